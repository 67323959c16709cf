/* Convolution and pooling: ops over windows that slide along the last dimensions. */
#include "daemon/compiler/lower/rule.h"

enum { MAX_SPATIAL = 3, MAX_AMOUNT = 1 << 30 };

typedef struct {
    int64_t at[MAX_SPATIAL];
} Amounts;

typedef struct {
    int rank;
    Amounts kernel, stride, padding, dilation;
    bool round_up;
} Window;

static Amounts uniform(int64_t amount) {
    return (Amounts){{amount, amount, amount}};
}

/* One amount may stand for all, and none for `otherwise`. */
static Amounts arg_amounts(Site *s, int position, int rank, Amounts otherwise, int64_t least) {
    Dims given = arg_is_none(s, position) ? (Dims){0} : arg_sizes(s, position);
    if (given.rank > 1 && given.rank != rank)
        INVALID(s, "argument %d must have 1 or %d integers", position, rank);
    for (int d = 0; d < rank; d++) {
        const Expr *amount =
            given.rank ? given.at[given.rank > 1 ? d : 0] : ir_int(s->p, otherwise.at[d]);
        if (!expr_is_constant(amount) || amount->min < least || amount->min > MAX_AMOUNT)
            INVALID(s, "argument %d must have constants from %d to 2^30", position, (int)least);
        otherwise.at[d] = amount->min;
    }
    return otherwise;
}

static int64_t reach(const Window *w, int d) {
    return (w->kernel.at[d] - 1) * w->dilation.at[d] + 1;
}

static const Expr *window_count(Site *s, const Window *w, int d, const Expr *size) {
    const Expr *stride = ir_int(s->p, w->stride.at[d]);
    const Expr *slack = expr_plus(size, 2 * w->padding.at[d] - reach(w, d));
    const Expr *count = expr_plus((w->round_up ? expr_ceil_div : expr_div)(slack, stride), 1);
    if (w->round_up) /* the last window must start inside the input or its left padding */
        count = expr_min(count, expr_ceil_div(expr_plus(size, w->padding.at[d]), stride));
    if (count->max < 1)
        INVALID(s, "the window is larger than the padded input");
    return count;
}

/* [..., positions..., kernel...] of x, with `fill` outside it. */
static Node *windows(Site *s, Node *x, const Window *w, Number fill) {
    Program *p = s->p;
    int rank = x->sizes.rank, first = rank - w->rank;
    Dims padded = x->sizes, start = dims_filled(rank, ir_int(p, 0)), sizes = x->sizes;
    Map map = map_identity(p, rank);
    for (int d = 0; d < w->rank; d++) {
        int dim = first + d;
        sizes.at[dim] = window_count(s, w, d, x->sizes.at[dim]);
        start.at[dim] = ir_int(p, w->padding.at[d]);
        padded.at[dim] = expr_plus(padded.at[dim], 2 * w->padding.at[d]);
        if (w->round_up)
            padded.at[dim] = expr_plus(padded.at[dim], w->stride.at[d] - 1);
        map.step.at[dim] = ir_int(p, w->stride.at[d]);
        dims_push(&sizes, ir_int(p, w->kernel.at[d]));
        dims_push(&map.step, ir_int(p, w->dilation.at[d]));
        map.axis[rank + d] = dim;
    }
    return ir_view(p, ir_pad(p, x, padded, start, fill), sizes, map);
}

/* Pooling. The variant is the number of spatial dimensions. */

static Window read_pool(Site *s, const Node *x) {
    Window w = {s->rule->variant, .dilation = uniform(1)};
    if (x->sizes.rank != w.rank + 1 && x->sizes.rank != w.rank + 2)
        INVALID(s, "the input must have %d or %d dimensions", w.rank + 1, w.rank + 2);
    w.kernel = arg_amounts(s, 1, w.rank, uniform(0), 1);
    w.stride = arg_amounts(s, 2, w.rank, w.kernel, 1);
    w.padding = arg_amounts(s, 3, w.rank, uniform(0), 0);
    return w;
}

static Axes kernel_axes(const Node *x, const Window *w) {
    return axes_all(w->rank) << x->sizes.rank;
}

/* The sizes of x's last dimensions, with ones before them. */
static Dims plane_of(Site *s, const Node *x, const Window *w) {
    Dims plane = x->sizes;
    for (int d = 0; d < plane.rank - w->rank; d++)
        plane.at[d] = ir_int(s->p, 1);
    return plane;
}

static Node *max_pool(Site *s) {
    Program *p = s->p;
    Node *x = arg_float(s, 0);
    Window w = read_pool(s, x);
    w.dilation = arg_amounts(s, 4, w.rank, uniform(1), 1);
    w.round_up = arg_bool(s, 5, false);
    Axes axes = kernel_axes(x, &w);
    Node *all = windows(s, x, &w, op_identity(OP_MAX, x->dtype));
    Node *best = ir_reduce(p, OP_MAX, all, axes);
    if (s->call->results > 1) {
        /* Eager gives the first of equal values, but the last NaN. */
        Dims plane = plane_of(s, x, &w);
        Node *places = ir_reshape(p, ir_iota(p, DIMS(dims_product(p->algebra, &plane)), 0), plane);
        places = windows(s, places, &w, op_identity(OP_MIN, I64));
        Node *nans = where(s, op2(s, OP_NE, all, all), places, like(s, places, -1));
        Node *index = where(s, op2(s, OP_NE, best, best), ir_reduce(p, OP_MAX, nans, axes),
                            formula_first_match(s, all, best, places, axes));
        site_yield(s, ir_squeeze(p, index, axes));
    }
    return cast(s, ir_squeeze(p, best, axes), arg_tensor(s, 0)->dtype);
}

static Node *average_pool(Site *s) {
    Program *p = s->p;
    Node *x = arg_float(s, 0);
    Window w = read_pool(s, x);
    w.round_up = arg_bool(s, 4, false);
    Axes axes = kernel_axes(x, &w);
    Node *all = windows(s, x, &w, (Number){0}), *divisor;
    if (!arg_is_none(s, 6)) {
        divisor = arg_as(s, 6, x->dtype);
    } else if (!arg_bool(s, 5, true)) {
        Node *ones = ir_constant(p, x->dtype, plane_of(s, x, &w), number_of(x->dtype, 1));
        divisor = ir_reduce(p, OP_ADD, windows(s, ones, &w, (Number){0}), axes);
    } else if (!w.round_up) {
        divisor = formula_count(s, all, axes);
    } else {
        UNSUPPORTED(s, "it counts padding and rounds the size up");
    }
    Node *average = op2(s, OP_DIV, ir_reduce(p, OP_ADD, all, axes), divisor);
    return cast(s, ir_squeeze(p, average, axes), arg_tensor(s, 0)->dtype);
}

static Node *adaptive_average_pool(Site *s) {
    Node *x = arg_float(s, 0);
    int rank = s->rule->variant, first = x->sizes.rank - rank;
    if (first < 1)
        INVALID(s, "the input must have over %d dimensions", rank);
    Amounts counts = arg_amounts(s, 1, rank, uniform(0), 1);
    Dims sizes = dims_range(&x->sizes, 0, first);
    Axes axes = 0;
    for (int d = 0; d < rank; d++) {
        if (!expr_is_multiple(x->sizes.at[first + d], counts.at[d]))
            UNSUPPORTED(s, "its windows differ in size");
        dims_push(&sizes, ir_int(s->p, counts.at[d]));
        axes |= 1u << sizes.rank;
        dims_push(&sizes, expr_over(x->sizes.at[first + d], counts.at[d]));
    }
    Node *average = formula_mean(s, ir_reshape(s->p, x, sizes), axes);
    return cast(s, ir_squeeze(s->p, average, axes), arg_tensor(s, 0)->dtype);
}

/* Convolution */

static Node *library_convolution(Site *s, const Window *w, int64_t groups, Layout result) {
    Arena *arena = s->p->arena;
    Gcd__Library *library = MESSAGE(arena, library);
    Amounts lists[] = {w->stride, w->padding, w->dilation,
                       arg_amounts(s, 7, w->rank, uniform(0), 0)};
    ADD(arena, library, integers, arg_bool(s, 6, false));
    ADD(arena, library, integers, groups);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (int d = 0; d < w->rank; d++)
            ADD(arena, library, integers, lists[i].at[d]);
    Node *operands[] = {arg_pinned(s, 0), arg_pinned(s, 1)};
    return ir_add(s->p, (Node){OP_LIBRARY,
                               result.dtype,
                               result.sizes,
                               2,
                               operands,
                               {.library = library},
                               .strides = result.strides});
}

/* Each group's weights times the matrix whose columns are its windows. */
static Node *product_convolution(Site *s, Node *x, Node *weight, Window *w, int64_t groups) {
    Program *p = s->p;
    if (arg_bool(s, 6, false))
        UNSUPPORTED(s, "a transposed convolution needs PyTorch");
    if (x->sizes.at[1] != expr_times(weight->sizes.at[1], groups) ||
        !expr_is_multiple(weight->sizes.at[0], groups))
        INVALID(s, "the channels of %s do not fit the weight %s", dims_text(p->arena, &x->sizes),
                dims_text(p->arena, &weight->sizes));
    Order order = order_row_major();
    for (int d = 0; d < w->rank; d++) {
        const Expr *size = weight->sizes.at[2 + d];
        if (!expr_is_constant(size) || size->min < 1 || size->min > MAX_AMOUNT)
            UNSUPPORTED(s, "the kernel's size is symbolic, 0 or too large");
        w->kernel.at[d] = size->min;
        order.at[2 + d] = 2 + w->rank + d;
        order.at[2 + w->rank + d] = 2 + d;
    }
    Node *all = windows(s, x, w, (Number){0});
    Dims places = dims_range(&all->sizes, 2, 2 + w->rank);
    Dims taps = dims_range(&weight->sizes, 1, 2 + w->rank);
    const Expr *g = ir_int(p, groups), *k = dims_product(p->algebra, &taps), *n = x->sizes.at[0];
    Node *columns =
        ir_reshape(p, ir_permute(p, all, order), DIMS(n, g, k, dims_product(p->algebra, &places)));
    Node *rows = ir_reshape(p, weight, DIMS(g, expr_div(weight->sizes.at[0], g), k));
    return ir_reshape(p, formula_product(s, rows, columns, NULL),
                      dims_join(&DIMS(n, weight->sizes.at[0]), &places));
}

/* The bias is added apart, as in eager, where it fuses with what follows. */
static Node *convolution(Site *s) {
    Node *x = arg_tensor(s, 0), *weight = arg_tensor(s, 1), *bias = arg_optional(s, 2), *result;
    Window w = {weight->sizes.rank - 2};
    if (w.rank < 1 || w.rank > MAX_SPATIAL || x->sizes.rank != weight->sizes.rank)
        INVALID(s, "input and weight must have one rank, from 3 to 5");
    w.stride = arg_amounts(s, 3, w.rank, uniform(1), 1);
    w.padding = arg_amounts(s, 4, w.rank, uniform(0), 0);
    w.dilation = arg_amounts(s, 5, w.rank, uniform(1), 1);
    int64_t groups = arg_amounts(s, 8, 1, uniform(1), 1).at[0];
    Layout stated;
    if (s->p->job->options->hosted && site_stated(s, &stated) && stated.sizes.rank == x->sizes.rank)
        result = library_convolution(s, &w, groups, stated);
    else
        result = product_convolution(s, x, weight, &w, groups);
    if (!bias)
        return result;
    Dims channels = dims_filled(w.rank + 1, ir_int(s->p, 1));
    channels.at[0] = result->sizes.at[1];
    bias = widen(s, ir_reshape(s->p, cast(s, bias, result->dtype), channels));
    return cast(s, op2(s, OP_ADD, widen(s, result), bias), result->dtype);
}

const Rule window_rules[] = {
    {"convolution", 9, convolution},
    {"max_pool1d", 6, max_pool, .variant = 1},
    {"max_pool2d max_pool2d_with_indices", 6, max_pool, .variant = 2},
    {"max_pool3d max_pool3d_with_indices", 6, max_pool, .variant = 3},
    {"avg_pool2d", 7, average_pool, .variant = 2},
    {"avg_pool3d", 7, average_pool, .variant = 3},
    {"_adaptive_avg_pool2d", 2, adaptive_average_pool, .variant = 2},
    {"_adaptive_avg_pool3d", 2, adaptive_average_pool, .variant = 3},
    {0},
};
