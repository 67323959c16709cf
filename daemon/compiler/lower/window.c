#include "daemon/compiler/lower/window.h"

Amounts arg_amounts(CallSite *s, int position, int rank, Amounts otherwise, int64_t least) {
    Dims given = arg_is_none(s, position) ? (Dims){0} : arg_sizes(s, position);
    if (given.rank > 1 && given.rank != rank)
        INVALID(s, "argument %d must have 1 or %d integers", position, rank);
    for (int d = 0; d < rank; d++) {
        const Expr *amount =
            given.rank ? given.at[given.rank > 1 ? d : 0] : ir_int(s->ir, otherwise.at[d]);
        if (!expr_is_constant(amount) || amount->min < least || amount->min > MAX_AMOUNT)
            INVALID(s, "argument %d must have constants from %d to 2^30", position, (int)least);
        otherwise.at[d] = amount->min;
    }
    return otherwise;
}

const Expr *window_count(Ir *ir, const Window *w, int d, const Expr *size) {
    const Expr *stride = ir_int(ir, w->stride.at[d]);
    const Expr *slack = expr_plus(size, 2 * w->padding.at[d] - window_reach(w, d));
    const Expr *count = expr_plus((w->round_up ? expr_ceil_div : expr_div)(slack, stride), 1);
    if (w->round_up) /* the last window must start inside the input or its left padding */
        count = expr_min(count, expr_ceil_div(expr_plus(size, w->padding.at[d]), stride));
    if (count->max < 1)
        arena_fail(ir->arena, ERROR_INVALID, "the window is larger than the padded input");
    return count;
}

/* The padded tensor may be stored, so it is widened only afterwards. Every fill is exact. */
static Node *pad(Ir *ir, Node *x, Dims sizes, Dims start, Number fill) {
    bool is_widened = x->op == OP_CAST && x->dtype == dtype_widened(x->operands[0]->dtype);
    return ir_cast(ir, ir_pad(ir, is_widened ? x->operands[0] : x, sizes, start, fill), x->dtype);
}

Node *windows(Ir *ir, Node *x, const Window *w, Number fill) {
    int rank = x->sizes.rank, first = rank - w->rank;
    Dims padded = x->sizes, start = dims_filled(rank, ir_int(ir, 0)), sizes = x->sizes;
    Map map = map_identity(ir, rank);
    for (int d = 0; d < w->rank; d++) {
        int dim = first + d;
        sizes.at[dim] = window_count(ir, w, d, x->sizes.at[dim]);
        start.at[dim] = ir_int(ir, w->padding.at[d]);
        padded.at[dim] = expr_plus(padded.at[dim], 2 * w->padding.at[d]);
        if (w->round_up)
            padded.at[dim] = expr_plus(padded.at[dim], w->stride.at[d] - 1);
        map.step.at[dim] = ir_int(ir, w->stride.at[d]);
        dims_push(&sizes, ir_int(ir, w->kernel.at[d]));
        dims_push(&map.step, ir_int(ir, w->dilation.at[d]));
        map.axis[rank + d] = dim;
    }
    return ir_view(ir, pad(ir, x, padded, start, fill), sizes, map);
}

Node *counting(Ir *ir, const Expr *size, int after) {
    Dims sizes = dims_filled(after, ir_int(ir, 1));
    dims_insert(&sizes, 0, size);
    return ir_iota(ir, sizes, 0);
}

Node *clamp_index(Ir *ir, Node *index, const Expr *size) {
    Node *last = ir_size(ir, expr_plus(size, -1));
    return ir_pointwise(ir, OP_MIN, ir_with_number(ir, OP_MAX, index, 0, false), last, NULL);
}

Node *windows_at(Ir *ir, Node *x, int dim, Node *places) {
    Dims sizes = x->sizes;
    sizes.at[dim] = places->sizes.at[0];
    dims_insert(&sizes, dim + 1, places->sizes.at[1]);
    Node *indices[MAX_DIMS];
    for (int d = 0; d < x->sizes.rank; d++)
        indices[d] =
            d == dim ? ir_check(ir, places, x->sizes.at[d]) : ir_iota(ir, sizes, d + (d > dim));
    return ir_gather(ir, x, sizes, indices);
}

Node *sum_away(Ir *ir, Node *x, Axes axes) {
    return ir_squeeze(ir, ir_reduce(ir, OP_ADD, x, axes), axes);
}
