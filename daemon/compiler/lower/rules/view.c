/* Ops that give another view of their first argument, or a copy of one, or replace one. */
#include "daemon/compiler/lower/rule.h"

static Node *same(CallSite *s) {
    return arg_tensor(s, 0);
}

/* A dimension of a tensor that must have some. */
static int real_dim(CallSite *s, int position, const Node *x, int otherwise) {
    if (!x->sizes.rank)
        INVALID(s, "the tensor has no dimensions");
    return arg_dim(s, position, x->sizes.rank, otherwise);
}

static Node *reshape(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    Layout stated;
    if (site_stated(s, &stated))
        return ir_reshape(s->ir, x, stated.sizes);
    Dims sizes = arg_sizes(s, 1);
    Axes unknown = 0;
    for (int d = 0; d < sizes.rank; d++) {
        if (sizes.at[d]->max < 0 && (unknown || !expr_is(sizes.at[d], -1)))
            INVALID(s, "only one size may be -1, and none less");
        unknown |= (Axes)expr_is(sizes.at[d], -1) << d;
    }
    Dims known = dims_select(&sizes, ~unknown);
    if (unknown)
        sizes.at[__builtin_ctz(unknown)] =
            expr_div(ir_numel(s->ir, x), dims_product(s->ir->algebra, &known));
    return ir_reshape(s->ir, x, sizes);
}

static Node *flatten(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    int rank = x->sizes.rank, first = arg_dim(s, 1, rank, 0), last = arg_dim(s, 2, rank, -1);
    if (first > last)
        INVALID(s, "the first dimension comes after the last");
    Axes joined = axes_all(last + 1) & ~axes_all(first);
    Dims sizes = dims_select(&x->sizes, ~joined), inner = dims_select(&x->sizes, joined);
    dims_insert(&sizes, first, dims_product(s->ir->algebra, &inner));
    return ir_reshape(s->ir, x, sizes);
}

static Node *permute(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    Dims dims = arg_sizes(s, 1);
    if (dims.rank != x->sizes.rank || arg_axes(s, 1, dims.rank) != axes_all(dims.rank))
        INVALID(s, "it must name each of the %d dimensions once", x->sizes.rank);
    Order order = order_row_major();
    for (int k = 0; k < dims.rank; k++)
        order.at[k] = site_wrap_dim(s, dims.at[k]->min, dims.rank);
    return ir_permute(s->ir, x, order);
}

static Node *transpose(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    return ir_transpose(s->ir, x, arg_dim(s, 1, x->sizes.rank, 0),
                        arg_dim(s, 2, x->sizes.rank, -1));
}

static Node *expand(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    Dims sizes = arg_sizes(s, 1);
    for (int d = 0, added = sizes.rank - x->sizes.rank; d < sizes.rank; d++) {
        if (expr_is(sizes.at[d], -1) && d >= added && added >= 0)
            sizes.at[d] = x->sizes.at[d - added];
        if (sizes.at[d]->max < 0)
            INVALID(s, "size %d is negative", d);
    }
    return ir_expand(s->ir, x, sizes);
}

static Node *squeeze(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    bool names_none = !arg_is_none(s, 1) && !arg_sizes(s, 1).rank;
    Axes axes = names_none ? 0 : arg_axes(s, 1, x->sizes.rank);
    for (int d = 0; d < x->sizes.rank; d++)
        if (!expr_is(x->sizes.at[d], 1))
            axes &= ~(1u << d);
    return ir_squeeze(s->ir, x, axes);
}

static Node *unsqueeze(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    return ir_unsqueeze(s->ir, x, arg_dim(s, 1, x->sizes.rank + 1, 0));
}

/* Python's negative positions count from the end. */
static const Expr *from_start(CallSite *s, const Expr *position, const Expr *size) {
    if (position->min < 0 && position->max >= 0)
        UNSUPPORTED(s, "the sign of position %s is unknown", expr_text(position));
    return position->min < 0 ? expr_add(position, size) : position;
}

static const Expr *slice_end(CallSite *s, int position, const Expr *size, const Expr *otherwise) {
    const Expr *end = arg_size(s, position, otherwise);
    if (end->min >= INT64_MAX / 2 || end->max <= INT64_MIN / 2)
        return end->min > 0 ? size : ir_int(s->ir, 0);
    return expr_min(expr_max(from_start(s, end, size), ir_int(s->ir, 0)), size);
}

/* The arguments from `first` on are the dimension, start, end and step. */
static Node *sliced(CallSite *s, int first) {
    Node *x = arg_tensor(s, 0);
    int dim = real_dim(s, first, x, 0);
    const Expr *size = x->sizes.at[dim], *zero = ir_int(s->ir, 0);
    const Expr *start = slice_end(s, first + 1, size, zero),
               *step = arg_size(s, first + 3, ir_int(s->ir, 1));
    if (step->min <= 0)
        INVALID(s, "the step must be positive");
    const Expr *count =
        expr_ceil_div(expr_max(expr_sub(slice_end(s, first + 2, size, size), start), zero), step);
    /* PyTorch may know more about a symbolic count than its symbols' ranges show. */
    Layout stated = first == 1 ? (Layout){0} : arg_value(s, 1)->layout;
    if (!expr_is_constant(count) && (first > 1 || site_stated(s, &stated)) &&
        stated.sizes.rank > dim)
        count = stated.sizes.at[dim];
    return ir_slice(s->ir, x, dim, start, count, step);
}

static Node *slice(CallSite *s) {
    return sliced(s, 1);
}

/* Argument 0, with argument 1 in place of this view of it. */
static Node *replace_view(CallSite *s, Node *view) {
    Node *x = arg_tensor(s, 0), *piece = cast(s, arg_tensor(s, 1), x->dtype);
    if (!dims_equal(&piece->sizes, &view->sizes))
        INVALID(s, "the source must have sizes %s", dims_text(s->ir->arena, &view->sizes));
    for (; view != x; view = view->operands[0])
        piece = ir_update(s->ir, view->operands[0], piece, *view->with.map);
    return piece;
}

static Node *slice_scatter(CallSite *s) {
    return replace_view(s, sliced(s, 2));
}

static Node *element(CallSite *s, Node *x, int dim, const Expr *position) {
    const Expr *one = ir_int(s->ir, 1);
    return ir_squeeze(s->ir, ir_slice(s->ir, x, dim, position, one, one), 1u << dim);
}

/* The arguments from `first` on are the dimension and the index. */
static Node *selected(CallSite *s, int first) {
    Node *x = arg_tensor(s, 0);
    int dim = real_dim(s, first, x, 0);
    const Expr *size = x->sizes.at[dim],
               *position = from_start(s, arg_size(s, first + 1, NULL), size);
    bool inside = position->min >= 0 && expr_proves_lt(position, size);
    bool vouched = s->call->n_types && (position->uses || size->uses);
    if (!inside && !vouched)
        INVALID(s, "index %s is out of range for size %s", expr_text(arg_size(s, first + 1, NULL)),
                expr_text(size));
    return element(s, x, dim, position);
}

static Node *select_one(CallSite *s) {
    return selected(s, 1);
}

static Node *select_scatter(CallSite *s) {
    return replace_view(s, selected(s, 2));
}

static Node *yield_all(CallSite *s, Nodes pieces) {
    if (!pieces.count)
        UNSUPPORTED(s, "it has no results");
    for (size_t i = 1; i < pieces.count; i++)
        site_yield(s, pieces.at[i]);
    return pieces.at[0];
}

static Node *unbind(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    int dim = real_dim(s, 1, x, 0);
    Nodes pieces = {0};
    for (int64_t i = 0; i < s->call->results && i < x->sizes.at[dim]->min; i++)
        PUSH(s->ir->arena, pieces, element(s, x, dim, ir_int(s->ir, i)));
    return yield_all(s, pieces);
}

static const Expr *stated_size(CallSite *s, size_t result, int dim) {
    Layout layout = layout_of_type(s->ir, s->call->types[result]);
    if (dim >= layout.sizes.rank)
        INVALID(s, "result %zu is stated to have too few dimensions", result);
    return layout.sizes.at[dim];
}

/* Argument 1 is the pieces' size, or a list of their sizes. */
static Node *split(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    int dim = real_dim(s, 2, x, 0);
    const Arg *sizes = arg_is_none(s, 1) ? NULL : s->call->args[1];
    const Expr *start = ir_int(s->ir, 0), *total = x->sizes.at[dim];
    bool listed = sizes && sizes->is_list;
    Nodes pieces = {0};
    for (size_t i = 0; i < s->call->results && (!listed || i < sizes->n_items); i++) {
        const Item *item = listed ? sizes->items[i] : NULL;
        const Expr *count =
            !item ? expr_min(arg_size(s, 1, NULL), expr_sub(total, start))
            : item->kind_case == GCD__ITEM__KIND_SIZE    ? ir_size_of(s->ir, item->size)
            : item->kind_case == GCD__ITEM__KIND_INTEGER ? ir_int(s->ir, item->integer)
                                                         : ir_int(s->ir, -1);
        if (i < s->call->n_types && (count->uses || total->uses))
            count = stated_size(s, i, dim); /* PyTorch's guards vouch for it */
        else if (count->min < 0 || !expr_proves_le(expr_add(start, count), total))
            INVALID(s, "the pieces do not fit in size %s", expr_text(total));
        PUSH(s->ir->arena, pieces, ir_slice(s->ir, x, dim, start, count, ir_int(s->ir, 1)));
        start = expr_add(start, count);
    }
    return yield_all(s, pieces);
}

const Rule view_rules[] = {
    {"alias detach lift_fresh", 1, same, .flags = IS_VIEW},
    {"reshape view _unsafe_view", 2, reshape, .flags = IS_VIEW},
    {"flatten.using_ints", 3, flatten, .flags = IS_VIEW},
    {"permute", 2, permute, .flags = IS_VIEW},
    {"transpose.int", 3, transpose, .flags = IS_VIEW},
    {"t", 1, transpose, .flags = IS_VIEW},
    {"expand", 3, expand, .flags = IS_VIEW},
    {"squeeze squeeze.dim squeeze.dims", 2, squeeze, .flags = IS_VIEW},
    {"unsqueeze", 2, unsqueeze, .flags = IS_VIEW},
    {"slice.Tensor", 5, slice, .flags = IS_VIEW},
    {"select.int", 3, select_one, .flags = IS_VIEW},
    {"unbind.int", 2, unbind, .flags = IS_VIEW},
    {"split.Tensor split_with_sizes unsafe_split.Tensor", 3, split, .flags = IS_VIEW},
    {"slice_scatter", 6, slice_scatter},
    {"select_scatter", 4, select_scatter},
    {"alias_copy", 1, same},
    {"view_copy", 2, reshape},
    {"permute_copy", 2, permute},
    {"transpose_copy.int", 3, transpose},
    {"t_copy", 1, transpose},
    {"expand_copy", 3, expand},
    {"squeeze_copy squeeze_copy.dim squeeze_copy.dims", 2, squeeze},
    {"unsqueeze_copy", 2, unsqueeze},
    {"unbind_copy.int", 2, unbind},
    {"split_with_sizes_copy", 3, split},
    {0},
};
