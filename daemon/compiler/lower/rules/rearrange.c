/* Ops that join, pad and rearrange elements by position alone. */
#include "daemon/compiler/lower/rule.h"

/* A kernel chooses among at most this many pieces of a concatenation. */
enum { MAX_PIECES = 16 };

static Node *join(CallSite *s, Node **pieces, size_t count, int dim) {
    Ir *ir = s->ir;
    if (count > MAX_PIECES) {
        size_t each = (count + MAX_PIECES - 1) / MAX_PIECES, parts = 0;
        Node *joined[MAX_PIECES];
        for (size_t i = 0; i < count; i += each)
            joined[parts++] = join(s, pieces + i, count - i < each ? count - i : each, dim);
        return join(s, joined, parts, dim);
    }
    Dims sizes = pieces[0]->sizes;
    for (size_t i = 1; i < count; i++)
        sizes.at[dim] = expr_add(sizes.at[dim], pieces[i]->sizes.at[dim]);
    Node *whole = ir_constant(ir, pieces[0]->dtype, sizes, (Number){0});
    Map map = map_identity(ir, sizes.rank);
    for (size_t i = 0; i < count; i++) {
        whole = ir_update(ir, whole, pieces[i], map);
        map.start.at[dim] = expr_add(map.start.at[dim], pieces[i]->sizes.at[dim]);
    }
    return whole;
}

enum { NEW_DIMENSION = 1 };

static Node *concatenate(CallSite *s) {
    Nodes given = arg_tensors(s, 0, false), pieces = {0};
    bool stacks = s->rule->variant == NEW_DIMENSION;
    DType dtype = NO_DTYPE;
    EACH (piece, given)
        dtype = dtype_promote(dtype, piece->dtype);
    /* For old programs' sake, an empty vector may be joined to anything. */
    EACH (piece, given)
        if (stacks || piece->sizes.rank != 1 || !expr_is(piece->sizes.at[0], 0))
            PUSH(s->ir->arena, pieces, cast(s, piece, dtype));
    if (!pieces.count)
        return cast(s, given.at[0], dtype);

    Dims first = pieces.at[0]->sizes;
    int dim = arg_dim(s, 1, first.rank + stacks, 0);
    Axes equal = stacks ? ~0u : ~(1u << dim);
    EACH (piece, pieces) {
        Dims a = dims_select(&piece->sizes, equal), b = dims_select(&first, equal);
        if (piece->sizes.rank != first.rank || !(first.rank + stacks) || !dims_equal(&a, &b))
            INVALID(s, "sizes %s and %s cannot be joined", dims_text(s->ir->arena, &first),
                    dims_text(s->ir->arena, &piece->sizes));
        pieces.at[piece_at] = stacks ? ir_unsqueeze(s->ir, piece, dim) : piece;
    }
    return join(s, pieces.at, pieces.count, dim);
}

static Node *constant_pad(CallSite *s) {
    Ir *ir = s->ir;
    Node *x = arg_tensor(s, 0);
    Dims pads = arg_sizes(s, 1), sizes = x->sizes, start = dims_filled(sizes.rank, ir_int(ir, 0));
    if (pads.rank % 2 || pads.rank > 2 * sizes.rank)
        INVALID(s, "it needs two amounts for each padded dimension");
    for (int i = 0; i < pads.rank; i += 2) {
        int d = sizes.rank - 1 - i / 2;
        const Expr *zero = ir_int(ir, 0), *low = pads.at[i], *high = pads.at[i + 1];
        const Expr *kept =
            expr_add(sizes.at[d], expr_add(expr_min(low, zero), expr_min(high, zero)));
        if (!expr_proves_le(zero, kept))
            INVALID(s, "it cuts off more than there is");
        x = ir_slice(ir, x, d, expr_times(expr_min(low, zero), -1), kept, ir_int(ir, 1));
        start.at[d] = expr_max(low, zero);
        sizes.at[d] = expr_add(sizes.at[d], expr_add(low, high));
    }
    Node *fill = arg_is_none(s, 2) ? like(s, x, 0) : arg_as(s, 2, x->dtype);
    Map map = map_identity(ir, sizes.rank);
    map.start = start;
    fill = fill->op == OP_CONSTANT ? ir_constant(ir, x->dtype, sizes, fill->with.constant)
                                   : ir_expand(ir, fill, sizes);
    return ir_update(ir, fill, x, map);
}

static Node *flip(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    return ir_flip(s->ir, x, arg_sizes(s, 1).rank ? arg_axes(s, 1, x->sizes.rank) : 0);
}

static Node *repeat(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    Dims times = arg_sizes(s, 1);
    if (times.rank < x->sizes.rank)
        INVALID(s, "it needs a count for each dimension");
    while (x->sizes.rank < times.rank)
        x = ir_unsqueeze(s->ir, x, 0);
    for (int d = 0; d < times.rank; d++) {
        Dims spread = x->sizes, joined = x->sizes;
        if (times.at[d]->min < 0)
            INVALID(s, "count %d may be negative", d);
        dims_insert(&spread, d, times.at[d]);
        joined.at[d] = expr_mul(joined.at[d], times.at[d]);
        x = ir_reshape(s->ir, ir_expand(s->ir, ir_unsqueeze(s->ir, x, d), spread), joined);
    }
    return x;
}

enum { UPPER = 1 };

static Node *triangle(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    int rank = x->sizes.rank;
    if (rank < 2)
        INVALID(s, "the input must have two dimensions or more");
    Node *diagonal =
        op2(s, OP_SUB, ir_iota(s->ir, x->sizes, rank - 1), ir_iota(s->ir, x->sizes, rank - 2));
    Node *edge = ir_size(s->ir, arg_size(s, 1, ir_int(s->ir, 0)));
    Node *kept =
        s->rule->variant == UPPER ? op2(s, OP_LE, edge, diagonal) : op2(s, OP_LE, diagonal, edge);
    return where(s, kept, x, like(s, x, 0));
}

/* x at positions along one dimension that a formula gives. The check also keeps them in range
 * where a later pad asks for elements that do not exist. */
static Node *pick_along(CallSite *s, Node *x, int dim, Node *positions) {
    Node *indices[MAX_DIMS];
    Dims sizes = x->sizes;
    positions = ir_check(s->ir, positions, sizes.at[dim]);
    sizes.at[dim] = positions->sizes.at[0];
    for (int d = dim + 1; d < sizes.rank; d++)
        positions = ir_unsqueeze(s->ir, positions, positions->sizes.rank);
    for (int d = 0; d < sizes.rank; d++)
        indices[d] = d == dim ? positions : ir_iota(s->ir, sizes, d);
    return ir_gather(s->ir, x, sizes, indices);
}

/* The variant is the number of padded dimensions, and `op` is ABS to reflect at the edges. */
static Node *edge_pad(CallSite *s) {
    Ir *ir = s->ir;
    Node *x = arg_tensor(s, 0);
    Dims pads = arg_sizes(s, 1);
    bool reflects = s->rule->op == OP_ABS;
    if (pads.rank != 2 * s->rule->variant || x->sizes.rank <= s->rule->variant)
        INVALID(s, "it needs two amounts for each of %d dimensions, after at least one other",
                s->rule->variant);
    for (int i = 0; i < pads.rank; i += 2) {
        int dim = x->sizes.rank - 1 - i / 2;
        const Expr *size = x->sizes.at[dim], *low = pads.at[i], *high = pads.at[i + 1];
        if (low->min < 0 || high->min < 0 ||
            (reflects && !expr_proves_lt(expr_max(low, high), size)))
            UNSUPPORTED(s, "an amount may be negative, or too large to reflect");
        Node *at = op2(s, OP_SUB, ir_iota(ir, DIMS(expr_add(size, expr_add(low, high))), 0),
                       ir_size(ir, low));
        Node *last = ir_size(ir, expr_plus(size, -1));
        at = reflects
                 ? op2(s, OP_SUB, last, op1(s, OP_ABS, op2(s, OP_SUB, last, op1(s, OP_ABS, at))))
                 : op2(s, OP_MIN, opk(s, OP_MAX, at, 0), last);
        x = pick_along(s, x, dim, at);
    }
    return x;
}

static Node *rolled(CallSite *s, Node *x, int dim, const Expr *shift) {
    Ir *ir = s->ir;
    const Expr *size = x->sizes.at[dim], *moved = expr_mod(shift, size), *one = ir_int(ir, 1);
    if (!expr_is_constant(moved))
        UNSUPPORTED(s, "the shift is symbolic");
    Node *pieces[] = {ir_slice(ir, x, dim, expr_sub(size, moved), moved, one),
                      ir_slice(ir, x, dim, ir_int(ir, 0), expr_sub(size, moved), one)};
    return join(s, pieces, 2, dim);
}

static Node *roll(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    Dims shifts = arg_sizes(s, 1), dims = arg_is_none(s, 2) ? (Dims){0} : arg_sizes(s, 2),
         sizes = x->sizes;
    if (shifts.rank != (dims.rank ? dims.rank : 1) || (dims.rank && !sizes.rank))
        INVALID(s, "it needs a shift for each dimension");
    if (!dims.rank)
        return ir_reshape(
            s->ir, rolled(s, ir_reshape(s->ir, x, DIMS(ir_numel(s->ir, x))), 0, shifts.at[0]),
            sizes);
    for (int i = 0; i < dims.rank; i++) {
        if (!expr_is_constant(dims.at[i]))
            UNSUPPORTED(s, "a dimension is symbolic");
        x = rolled(s, x, site_wrap_dim(s, dims.at[i]->min, sizes.rank), shifts.at[i]);
    }
    return x;
}

const Rule rearrange_rules[] = {
    {"roll", 3, roll},
    {"reflection_pad1d", 2, edge_pad, OP_ABS, 1},
    {"reflection_pad2d", 2, edge_pad, OP_ABS, 2},
    {"reflection_pad3d", 2, edge_pad, OP_ABS, 3},
    {"replication_pad1d", 2, edge_pad, .variant = 1},
    {"replication_pad2d", 2, edge_pad, .variant = 2},
    {"replication_pad3d", 2, edge_pad, .variant = 3},
    {"cat", 2, concatenate},
    {"stack", 2, concatenate, .variant = NEW_DIMENSION},
    {"constant_pad_nd", 3, constant_pad},
    {"flip", 2, flip},
    {"repeat", 2, repeat},
    {"tril", 2, triangle},
    {"triu", 2, triangle, .variant = UPPER},
    {0},
};
