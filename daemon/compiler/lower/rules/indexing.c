/* Ops that read or write the elements that tensors of indices name. Every index is checked. */
#include <string.h>

#include "daemon/compiler/lower/permutation.h"
#include "daemon/compiler/lower/rule.h"

/* One index for each of a tensor's dimensions, which all broadcast to `sizes`. */
typedef struct {
    Dims sizes;
    Node *indices[MAX_DIMS];
} Selection;

static Node *checked(CallSite *s, Node *index, const Expr *size, bool wraps) {
    if (index->dtype != I64 && index->dtype != I32)
        UNSUPPORTED(s, "an index is of %s", dtype_info(index->dtype)->name);
    index = cast(s, index, I64);
    if (wraps)
        index =
            where(s, opk(s, OP_LT, index, 0), op2(s, OP_ADD, index, ir_size(s->ir, size)), index);
    return ir_check(s->ir, index, size);
}

/* x[..., indices, ...]: indices[d] is NULL where dimension d is kept. The indices' common sizes
 * take their place if they are neighbours, and otherwise come first. */
static Selection select_by(CallSite *s, Node *x, Node *const *indices, bool wraps) {
    Dims common = {0};
    Axes indexed = 0;
    for (int d = 0; d < x->sizes.rank; d++) {
        if (indices[d])
            common = ir_broadcast_sizes(s->ir, &common, &indices[d]->sizes);
        indexed |= (Axes)(indices[d] != NULL) << d;
    }
    if (!indexed)
        INVALID(s, "it needs an index");
    Axes run = indexed >> __builtin_ctz(indexed);
    int before = run & (run + 1) ? 0 : __builtin_ctz(indexed);
    Dims sizes = dims_select(&x->sizes, ~indexed);
    int after = sizes.rank - before;
    for (int k = 0; k < common.rank; k++)
        dims_insert(&sizes, before + k, common.at[k]);

    Selection selection = {sizes};
    Node **all = selection.indices;
    for (int d = 0, kept = 0; d < x->sizes.rank; d++) {
        if (indices[d]) {
            all[d] = checked(s, indices[d], x->sizes.at[d], wraps);
            for (int k = 0; k < after; k++)
                all[d] = ir_unsqueeze(s->ir, all[d], all[d]->sizes.rank);
        } else {
            all[d] = ir_iota(s->ir, sizes, kept < before ? kept : kept + common.rank);
            kept++;
        }
    }
    return selection;
}

/* Along the dimension in argument 1, by the vector in argument 2. */
static Selection select_slices(CallSite *s, Node *x, bool wraps) {
    Node *index = arg_tensor(s, 2), *indices[MAX_DIMS] = {0};
    if (index->sizes.rank > 1)
        INVALID(s, "the index must be a vector");
    indices[arg_dim(s, 1, x->sizes.rank, 0)] =
        ir_reshape(s->ir, index, DIMS(ir_numel(s->ir, index)));
    return select_by(s, x, indices, wraps);
}

/* By the list in argument 1. */
static Selection select_advanced(CallSite *s, Node *x) {
    Node *indices[MAX_DIMS] = {0};
    Nodes given = arg_tensors(s, 1, true);
    if (given.count > (size_t)x->sizes.rank)
        INVALID(s, "%zu indices are too many for rank %d", given.count, x->sizes.rank);
    EACH (index, given)
        indices[index_at] = index;
    return select_by(s, x, indices, true);
}

/* Along the dimension in argument 1, by the tensor of x's rank in argument 2. */
static Selection select_elements(CallSite *s, Node *x) {
    Node *index = arg_tensor(s, 2);
    int dim = arg_dim(s, 1, x->sizes.rank, 0);
    if (index->sizes.rank != x->sizes.rank || !x->sizes.rank)
        INVALID(s, "the index must have the input's rank, which must not be 0");
    Selection selection = {index->sizes};
    for (int d = 0; d < x->sizes.rank; d++) {
        if (d != dim && !expr_proves_le(index->sizes.at[d], x->sizes.at[d]))
            INVALID(s, "the index is larger than the input in dimension %d", d);
        selection.indices[d] =
            d == dim ? checked(s, index, x->sizes.at[d], false) : ir_iota(s->ir, index->sizes, d);
    }
    return selection;
}

static Node *take(CallSite *s, Node *x, Selection selection) {
    return ir_gather(s->ir, x, selection.sizes, selection.indices);
}

/* Values are combined in 32 bits or more, and rounded once. */
static DType combined_dtype(CallSite *s, const Node *x, const Node *values) {
    if (values->dtype != x->dtype)
        INVALID(s, "the values must be of %s", dtype_info(x->dtype)->name);
    DType work = dtype_widened(x->dtype);
    return dtype_info(work)->bytes < 4 ? I32 : work;
}

static Node *put(CallSite *s, Op combiner, Node *x, Selection selection, Node *values) {
    DType dtype = x->dtype, wide = combined_dtype(s, x, values);
    DType work = combiner == OP_COPY ? dtype : wide;
    values = ir_expand(s->ir, cast(s, values, work), selection.sizes);
    return cast(s, ir_scatter(s->ir, combiner, cast(s, x, work), values, selection.indices), dtype);
}

/* Operands: the rows, the table, and a column of their checked indices. Of the places that name one
 * row, the last *leads*, and the others' gradients are added to its own. */
static Node *of_few_rows(Pullback *d, int operand) {
    if (operand != 1)
        return NULL;
    Ir *ir = d->ir;
    Node *table = d->node->operands[1], *index = d->node->operands[2];
    Dims few = DIMS(index->sizes.at[0], table->sizes.at[1]);
    Node *none = ir_constant(ir, I64, DIMS(table->sizes.at[0]), (Number){.integer = -1});
    Node *leaders = ir_scatter(ir, OP_MAX, none, ir_iota(ir, index->sizes, 0), &index);
    Node *g = widen(d, ir_reshape(ir, d->g, few));
    Node *sums =
        ir_scatter(ir, OP_ADD, like(d, g, 0), g,
                   (Node *[]){ir_gather(ir, leaders, index->sizes, &index), ir_iota(ir, few, 1)});
    leaders = ir_unsqueeze(ir, leaders, 1);
    Node *found = ir_gather(ir, sums, table->sizes,
                            (Node *[]){opk(d, OP_MAX, leaders, 0), ir_iota(ir, table->sizes, 1)});
    return cast(d, where(d, opk(d, OP_LT, leaders, 0), like(d, found, 0), found), table->dtype);
}

/* Sums are made in float32, which for a whole table of narrower floats takes long. */
static Node *look_up(CallSite *s, Node *table, Node *index) {
    Selection selection = select_by(s, table, (Node *[MAX_DIMS]){index}, false);
    Node *rows = take(s, table, selection);
    const Expr *count = ir_numel(s->ir, index);
    if (!s->lineage || dtype_widened(table->dtype) == table->dtype || count->min < 1 ||
        expr_hint(count) > expr_hint(table->sizes.at[0]) / 2)
        return rows;
    Node *column = ir_reshape(s->ir, selection.indices[0], DIMS(count, ir_int(s->ir, 1)));
    return ir_derived(s->ir, (Attributes){.derivative = of_few_rows}, 3,
                      (Node *[]){rows, table, column});
}

static Node *embedding(CallSite *s) {
    Node *table = arg_tensor(s, 0);
    if (table->sizes.rank != 2)
        INVALID(s, "the table must have two dimensions");
    Node *index = arg_tensor(s, 1), *rows = look_up(s, table, index);
    if (s->lineage && (arg_bool(s, 3, false) || arg_bool(s, 4, false)))
        UNSUPPORTED(s, "its gradient is sparse, or scaled by frequency");
    const Expr *padding = arg_size(s, 2, ir_int(s->ir, -1));
    if (expr_is(padding, -1))
        return rows;
    Node *learns = op2(s, OP_NE, cast(s, index, I64), ir_size(s->ir, padding));
    return site_slope(s, rows, rows, NULL, ir_unsqueeze(s->ir, learns, index->sizes.rank));
}

static Node *index_select(CallSite *s) {
    Node *x = arg_tensor(s, 0), *slices = take(s, x, select_slices(s, x, false));
    bool are_rows = !arg_dim(s, 1, x->sizes.rank, 0);
    return are_rows ? permutation_derive(s->ir, slices, x, arg_tensor(s, 2)) : slices;
}

static Node *advanced_index(CallSite *s) {
    Node *x = arg_tensor(s, 0), *taken = take(s, x, select_advanced(s, x));
    Nodes given = arg_tensors(s, 1, true);
    return given.count == 1 ? permutation_derive(s->ir, taken, x, given.at[0]) : taken;
}

static Node *gather(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    if (s->lineage && arg_bool(s, 3, false))
        UNSUPPORTED(s, "its gradient is sparse");
    return take(s, x, select_elements(s, x));
}

static Node *index_write(CallSite *s) {
    Node *x = arg_tensor(s, 0), *values = arg_tensor(s, 3);
    Selection selection = select_slices(s, x, false);
    if (!arg_is_none(s, 4) && (arg_is_symbolic(s, 4) || arg_real(s, 4, 1) != 1))
        values = cast(s, mul(s, widen(s, values), arg_operand(s, 4, x->dtype)), x->dtype);
    return put(s, s->rule->op, x, selection, values);
}

/* A value with a gradient goes by way of a mask, so that an index which repeats counts once. */
static Node *index_fill(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    if (!s->lineage || !arg_is_tensor(s, 3))
        return put(s, OP_COPY, x, select_slices(s, x, true), arg_as(s, 3, x->dtype));
    int dim = arg_dim(s, 1, x->sizes.rank, 0);
    Dims sizes = dims_filled(x->sizes.rank, ir_int(s->ir, 1));
    sizes.at[dim] = x->sizes.at[dim];
    Node *none = ir_constant(s->ir, BOOL, sizes, (Number){0}),
         *yes = ir_constant(s->ir, BOOL, (Dims){0}, number_of(BOOL, 1));
    return where(s, put(s, OP_COPY, none, select_slices(s, none, true), yes),
                 arg_as(s, 3, x->dtype), x);
}

/* x[mask] = value, which needs no count of the mask. */
static Node *put_by_mask(CallSite *s, Node *x, Node *mask, Node *value, bool adds) {
    Dims leading = dims_range(&x->sizes, 0,
                              mask->sizes.rank < x->sizes.rank ? mask->sizes.rank : x->sizes.rank);
    if (!dims_equal(&leading, &mask->sizes) || value->sizes.rank || value->dtype != x->dtype)
        UNSUPPORTED(s, "it writes more than one value by a mask");
    while (mask->sizes.rank < x->sizes.rank)
        mask = ir_unsqueeze(s->ir, mask, mask->sizes.rank);
    return where(s, mask,
                 adds ? cast(s, op2(s, OP_ADD, widen(s, x), widen(s, value)), x->dtype) : value, x);
}

static Node *index_put(CallSite *s) {
    Node *x = arg_tensor(s, 0), *values = arg_tensor(s, 2);
    Nodes given = arg_tensors(s, 1, true);
    bool adds = arg_bool(s, 3, false);
    if (adds && dtype_is_float8(x->dtype))
        UNSUPPORTED(s, "it would add in an 8-bit float");
    if (given.count == 1 && given.at[0] && given.at[0]->dtype == BOOL)
        return put_by_mask(s, x, given.at[0], values, adds);
    Node *result = put(s, adds ? OP_ADD : OP_COPY, x, select_advanced(s, x), values);
    bool inverts = !adds && given.count == 1 && permutation_is(given.at[0]) &&
                   permutation_is(values) && dims_equal(&given.at[0]->sizes, &x->sizes) &&
                   dims_equal(&values->sizes, &x->sizes);
    return inverts ? permutation_mark(s->ir, result) : result;
}

/* The part of argument 3 that a selection of elements covers. */
static Node *scattered_values(CallSite *s, const Node *x, Selection selection) {
    Node *values = arg_is_tensor(s, 3) ? arg_tensor(s, 3) : arg_as(s, 3, x->dtype);
    for (int d = 0; d < values->sizes.rank; d++) {
        if (values->sizes.rank != x->sizes.rank ||
            !expr_proves_le(selection.sizes.at[d], values->sizes.at[d]))
            INVALID(s, "the values must be at least as large as the index");
        values =
            ir_slice(s->ir, values, d, ir_int(s->ir, 0), selection.sizes.at[d], ir_int(s->ir, 1));
    }
    return values;
}

static Node *scatter(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    Selection selection = select_elements(s, x);
    return put(s, s->rule->op, x, selection, scattered_values(s, x, selection));
}

/* Operands: the result, the tensor, the values and their indices. All that equal the result share
 * its gradient. As in eager, an element of the tensor takes a share even if it took no part. */
static Node *of_extremes(Pullback *d, int operand) {
    Node **of = d->node->operands, *y = of[0], *values = of[2], **indices = of + 3;
    if (operand != 1 && operand != 2)
        return NULL;
    Node *kept = cast(d, op2(d, OP_EQ, of[1], y), y->dtype);
    Node *won =
        cast(d, op2(d, OP_EQ, values, ir_gather(d->ir, y, values->sizes, indices)), y->dtype);
    if (!d->shared)
        d->shared = op2(d, OP_DIV, d->g, ir_scatter(d->ir, OP_ADD, kept, won, indices));
    return operand == 1 ? mul(d, kept, d->shared)
                        : mul(d, won, ir_gather(d->ir, d->shared, values->sizes, indices));
}

static Node *with_extremes_gradient(CallSite *s, Node *y, Node *x, Selection selection,
                                    Node *values) {
    Node *operands[3 + MAX_DIMS] = {ir_detach(s->ir, y), x, values};
    for (int d = 0; d < x->sizes.rank; d++)
        operands[3 + d] = ir_expand(s->ir, selection.indices[d], selection.sizes);
    return ir_derived(s->ir, (Attributes){.derivative = of_extremes}, 3 + x->sizes.rank, operands);
}

static Op combiner_named(CallSite *s, const char *name, DType dtype) {
    if (!strcmp(name, "amax") || !strcmp(name, "amin"))
        return !strcmp(name, "amax") ? OP_MAX : OP_MIN;
    if (!strcmp(name, "prod") && !s->lineage)
        return OP_MUL;
    if (!strcmp(name, "sum") || (!strcmp(name, "mean") && dtype_is_float(dtype)))
        return OP_ADD;
    UNSUPPORTED(s, "the reduction %s needs PyTorch here", name);
}

/* Arguments 4 and 5 name the reduction, and say whether the tensor's own elements take part. */
static Node *reduce_into(CallSite *s, Node *given, Selection selection, Node *values) {
    const char *name = arg_word(s, 4, "");
    bool includes = arg_bool(s, 5, true);
    Op combiner = combiner_named(s, name, given->dtype);
    Node *x = cast(s, given, combined_dtype(s, given, values));
    values = ir_expand(s->ir, cast(s, values, x->dtype), selection.sizes);

    Node *none = ir_constant(s->ir, BOOL, x->sizes, (Number){0}), *left_out = none;
    if (!includes)
        left_out = put(s, OP_COPY, none, selection, cast(s, like(s, values, 1), BOOL));
    Node *nothing = ir_constant(s->ir, x->dtype, x->sizes, op_identity(combiner, x->dtype));
    Node *y = put(s, combiner, where(s, left_out, nothing, x), selection, values);
    if (!strcmp(name, "mean")) {
        Node *own = cast(s, opk(s, OP_EQ, left_out, 0), I64);
        Node *count = put(s, OP_ADD, own, selection, cast(s, like(s, values, 1), I64));
        y = op2(s, OP_DIV, y, cast(s, count, y->dtype));
    } else if (combiner != OP_ADD && s->lineage) {
        y = with_extremes_gradient(s, y, where(s, left_out, ir_detach(s->ir, x), x), selection,
                                   values);
    }
    return cast(s, y, given->dtype);
}

static Node *scatter_reduce(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    Selection selection = select_elements(s, x);
    return reduce_into(s, x, selection, scattered_values(s, x, selection));
}

static Node *index_reduce(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    return reduce_into(s, x, select_slices(s, x, false), arg_tensor(s, 3));
}

const Rule indexing_rules[] = {
    {"embedding", 5, embedding},
    {"index_select", 3, index_select},
    {"index.Tensor _unsafe_index.Tensor", 2, advanced_index},
    {"gather", 4, gather},
    {"index_add", 5, index_write, OP_ADD},
    {"index_copy", 4, index_write, OP_COPY},
    {"index_fill.int_Scalar index_fill.int_Tensor", 4, index_fill},
    {"index_put _unsafe_index_put", 4, index_put},
    {"scatter.src scatter.value", 4, scatter, OP_COPY},
    {"scatter_add", 4, scatter, OP_ADD},
    {"scatter_reduce.two", 6, scatter_reduce},
    {"index_reduce", 6, index_reduce},
    {0},
};
