/* Linear interpolation at the points of a grid. Both gradients follow from the primitives. */
#include "daemon/compiler/lower/window.h"

/* PyTorch's numbers for the arguments `interpolation_mode` and `padding_mode`. */
enum { LINEAR };
enum { ZEROS, BORDER };

/* From -1 .. 1 to a position among `size` elements. It has no gradient where it is held in. */
static Node *position_of(CallSite *s, Node *point, Node *size) {
    Node *last = opk(s, OP_SUB, size, 1), *shifted = opk(s, OP_ADD, point, 1);
    Node *twice = arg_bool(s, 4, false)
                      ? mul(s, shifted, last)
                      : ir_pointwise(s->ir, OP_FMA, shifted, size, like(s, size, -1));
    Node *at = opk(s, OP_MUL, twice, 0.5);
    if (arg_int(s, 3, ZEROS) == BORDER)
        return where(s, kop(s, OP_LT, 0, at), where(s, op2(s, OP_LT, at, last), at, last),
                     like(s, at, 0));
    /* Both taps of -2 are outside. So are those of a NaN, as in eager's CUDA kernel. */
    Node *is_near = op2(s, OP_AND, kop(s, OP_LT, -2, at), op2(s, OP_LT, at, size));
    return where(s, is_near, at, like(s, at, -2));
}

/* Coordinate k of each point: [batch, 1, points..., 1...], with a 1 for each dimension's taps. */
static Node *coordinate(Ir *ir, Node *grid, int k) {
    const Expr *one = ir_int(ir, 1);
    int last = grid->sizes.rank - 1;
    Node *picked = ir_unsqueeze(ir, ir_slice(ir, grid, last, ir_int(ir, k), one, one), 1);
    for (int i = 2; i < last; i++)
        picked = ir_unsqueeze(ir, picked, picked->sizes.rank);
    return picked;
}

static Node *grid_sample(CallSite *s) {
    Ir *ir = s->ir;
    Node *x = arg_float(s, 0), *grid = arg_float(s, 1);
    int rank = x->sizes.rank, sampled = rank - 2;
    if (sampled < 2 || sampled > MAX_SPATIAL || grid->sizes.rank != rank ||
        grid->sizes.at[0] != x->sizes.at[0] || !expr_is(grid->sizes.at[rank - 1], sampled) ||
        arg_tensor(s, 1)->dtype != arg_tensor(s, 0)->dtype)
        INVALID(s, "the grid must have the input's dtype, its batch, and 2 or 3 coordinates");
    if (arg_int(s, 2, LINEAR) != LINEAR || (uint64_t)arg_int(s, 3, ZEROS) > BORDER)
        UNSUPPORTED(s, "it is not linear, or it reflects");

    Dims sizes = dims_range(&grid->sizes, 0, rank - 1), taps = dims_filled(sampled, ir_int(ir, 2));
    dims_insert(&sizes, 1, x->sizes.at[1]);
    sizes = dims_join(&sizes, &taps);
    Node *indices[MAX_DIMS] = {ir_iota(ir, sizes, 0), ir_iota(ir, sizes, 1)}, *weights[MAX_DIMS];
    Node *inside = ir_constant(ir, BOOL, (Dims){0}, number_of(BOOL, 1));
    for (int d = 2; d < rank; d++) {
        int after = rank - 1 - d; /* a point names the innermost dimension first */
        Node *size = ir_size(ir, x->sizes.at[d]), *tap = counting(ir, taps.at[0], after);
        Node *at = position_of(s, coordinate(ir, grid, after), cast(s, size, x->dtype));
        Node *below = op1(s, OP_FLOOR, at), *index = op2(s, OP_ADD, cast(s, below, I64), tap);
        Node *held = clamp_index(ir, index, x->sizes.at[d]);
        inside = op2(s, OP_AND, inside, op2(s, OP_EQ, held, index));
        indices[d] = ir_check(ir, held, x->sizes.at[d]);
        weights[d] = where(s, opk(s, OP_EQ, tap, 0), op2(s, OP_SUB, opk(s, OP_ADD, below, 1), at),
                           op2(s, OP_SUB, at, below));
    }
    Node *terms = ir_gather(ir, x, sizes, indices);
    terms = where(s, inside, terms, like(s, terms, 0));
    for (int d = 2; d < rank; d++)
        terms = mul(s, terms, weights[d]);
    return cast(s, sum_away(ir, terms, axes_all(sampled) << rank), arg_tensor(s, 0)->dtype);
}

const Rule grid_sample_rules[] = {
    {"grid_sampler grid_sampler_2d grid_sampler_3d", 5, grid_sample},
    {0},
};
