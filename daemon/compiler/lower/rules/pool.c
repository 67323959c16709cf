/* Pooling. The variant is the number of spatial dimensions. */
#include "daemon/compiler/lower/window.h"

/* An element that lies in more windows than this gets its gradient by a scatter. */
enum { MAX_OVERLAP = 32 };

static Window read_pool(CallSite *s, const Node *x) {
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
static Dims plane_of(CallSite *s, const Node *x, const Window *w) {
    Dims plane = x->sizes;
    for (int d = 0; d < plane.rank - w->rank; d++)
        plane.at[d] = ir_int(s->ir, 1);
    return plane;
}

/* How many windows may hold one element. */
static int64_t overlap(const Window *w) {
    int64_t count = 1;
    for (int d = 0; d < w->rank && count <= MAX_OVERLAP; d++)
        count *= window_overlap(w, d);
    return count;
}

/* The strides that start at or before an element of x, along dimension d of the window. */
static const Expr *count_strides(Ir *ir, const Node *x, const Window *w, int d) {
    const Expr *size = x->sizes.at[x->sizes.rank - w->rank + d];
    return expr_ceil_div(expr_plus(size, w->padding.at[d]), ir_int(ir, w->stride.at[d]));
}

/* `cells` has two dimensions at `dim`, which count strides and the steps within one. They become
 * one that counts x's elements. */
static Node *by_element(Ir *ir, Node *cells, int dim, const Node *x, const Window *w, int d) {
    Dims sizes = dims_select(&cells->sizes, ~(2u << dim));
    sizes.at[dim] = expr_times(sizes.at[dim], w->stride.at[d]);
    return ir_slice(ir, ir_reshape(ir, cells, sizes), dim, ir_int(ir, w->padding.at[d]),
                    x->sizes.at[x->sizes.rank - w->rank + d], ir_int(ir, 1));
}

/* At each element of x, what `pooled` has for the window that starts `back` strides before the last
 * one to start at or before that element; 0 where there is no such window. */
static Node *from_window(Ir *ir, Node *pooled, const Node *x, const Window *w, Amounts back) {
    int first = x->sizes.rank - w->rank;
    Dims padded = pooled->sizes, start = dims_filled(padded.rank, ir_int(ir, 0));
    for (int d = 0; d < w->rank; d++) {
        start.at[first + d] = ir_int(ir, back.at[d]);
        padded.at[first + d] =
            expr_max(count_strides(ir, x, w, d), expr_plus(padded.at[first + d], back.at[d]));
    }
    Node *spread = ir_pad(ir, pooled, padded, start, (Number){0});
    for (int d = 0; d < w->rank; d++) {
        Dims cells = spread->sizes;
        dims_insert(&cells, first + d + 1, ir_int(ir, w->stride.at[d]));
        spread = by_element(ir, ir_expand(ir, ir_unsqueeze(ir, spread, first + d + 1), cells),
                            first + d, x, w, d);
    }
    return spread;
}

/* Where each element of x lies in that window, counted in row-major order; -1 if outside it. */
static Node *place_in_window(Pullback *d, const Node *x, const Window *w, Amounts back) {
    Ir *ir = d->ir;
    Node *place = ir_constant(ir, I32, (Dims){0}, (Number){0}), *inside = NULL;
    for (int k = 0; k < w->rank; k++) {
        double kernel = (double)w->kernel.at[k], dilation = (double)w->dilation.at[k];
        Node *steps = ir_iota(ir, DIMS(count_strides(ir, x, w, k), ir_int(ir, w->stride.at[k])), 1);
        Node *offset = opk(d, OP_ADD, cast(d, by_element(ir, steps, 0, x, w, k), I32),
                           (double)(back.at[k] * w->stride.at[k]));
        Node *tap = opk(d, OP_DIV, offset, dilation), *fits = opk(d, OP_LT, tap, kernel);
        if (dilation > 1)
            fits = op2(d, OP_AND, fits, op2(d, OP_EQ, opk(d, OP_MUL, tap, dilation), offset));
        inside = k ? op2(d, OP_AND, ir_unsqueeze(ir, inside, k), fits) : fits;
        place = op2(d, OP_ADD, opk(d, OP_MUL, ir_unsqueeze(ir, place, k), kernel), tap);
    }
    return where(d, inside, place, like(d, place, -1));
}

/* Operands: the result, x, and for max pooling the place that each window chose. Each element
 * collects from the few windows that hold it. */
static Node *pool_gradient(Pullback *d, int operand) {
    if (operand != 1)
        return NULL;
    const Window *w = d->node->with.context;
    Node *x = d->node->operands[1], *sum = NULL;
    for (int64_t i = 0; i < overlap(w); i++) {
        Amounts back = {0};
        for (int64_t k = 0, rest = i; k < w->rank; rest /= window_overlap(w, (int)k++))
            back.at[k] = rest % window_overlap(w, (int)k);
        Node *place = place_in_window(d, x, w, back), *gets = kop(d, OP_LE, 0, place);
        if (d->node->count > 2)
            gets = op2(d, OP_EQ, cast(d, from_window(d->ir, d->node->operands[2], x, w, back), I32),
                       place);
        Node *term = where(d, gets, widen(d, from_window(d->ir, d->g, x, w, back)), like(d, x, 0));
        sum = sum ? op2(d, OP_ADD, sum, term) : term;
    }
    return sum;
}

static Node *with_pool_gradient(CallSite *s, Node *y, Node *x, const Window *w, Node *choice) {
    Attributes with = {.derivative = pool_gradient,
                       .context = arena_copy(s->ir->arena, w, sizeof *w)};
    return ir_derived(s->ir, with, choice ? 3 : 2, (Node *[]){y, x, choice});
}

/* Of `places`, the one that eager picks in each window: the first of equal values, or the last NaN.
 * Padding has the greatest place. */
static Node *choose_place(CallSite *s, Node *all, Node *best, Node *places, Axes axes) {
    Node *nans = where(s, op2(s, OP_NE, all, all), places, like(s, places, -1));
    return where(s, op2(s, OP_NE, best, best), ir_reduce(s->ir, OP_MAX, nans, axes),
                 formula_first_match(s, all, best, places, axes));
}

static Node *counted(Ir *ir, Dims sizes, DType dtype) {
    return ir_cast(
        ir, ir_reshape(ir, ir_iota(ir, DIMS(dims_product(ir->algebra, &sizes)), 0), sizes), dtype);
}

static Node *max_pool(CallSite *s) {
    Ir *ir = s->ir;
    Node *x = arg_float(s, 0);
    Window w = read_pool(s, x);
    w.dilation = arg_amounts(s, 4, w.rank, uniform(1), 1);
    w.round_up = arg_bool(s, 5, false);
    Axes axes = kernel_axes(x, &w);
    Node *all = windows(ir, x, &w, op_identity(OP_MAX, x->dtype));
    Node *best = ir_reduce(ir, OP_MAX, all, axes);
    Node *places = windows(ir, counted(ir, plane_of(s, x, &w), I64), &w, op_identity(OP_MIN, I64));
    Node *chosen = choose_place(s, all, best, places, axes);
    site_yield(s, ir_squeeze(ir, chosen, axes));
    DType dtype = arg_tensor(s, 0)->dtype;
    if (!s->lineage || overlap(&w) > MAX_OVERLAP) {
        best = site_slope(s, best, all, NULL, op2(s, OP_EQ, places, chosen));
        return cast(s, ir_squeeze(ir, best, axes), dtype);
    }
    /* A place within the window takes less room than one within the plane. */
    Node *taps = counted(ir, dims_select(&all->sizes, axes), I32);
    Node *padding = ir_constant(ir, I32, taps->sizes, op_identity(OP_MIN, I32));
    Node *real =
        windows(ir, ir_constant(ir, BOOL, plane_of(s, x, &w), number_of(BOOL, 1)), &w, (Number){0});
    Node *choice =
        ir_squeeze(ir, choose_place(s, all, best, where(s, real, taps, padding), axes), axes);
    choice = cast(s, choice, ir_numel(ir, taps)->max <= UINT8_MAX ? U8 : I32);
    return with_pool_gradient(s, cast(s, ir_squeeze(ir, best, axes), dtype), x, &w, choice);
}

static Node *average_pool(CallSite *s) {
    Ir *ir = s->ir;
    Node *x = arg_float(s, 0);
    Window w = read_pool(s, x);
    w.round_up = arg_bool(s, 4, false);
    Axes axes = kernel_axes(x, &w);
    Node *all = windows(ir, x, &w, (Number){0}), *divisor;
    if (!arg_is_none(s, 6)) {
        divisor = arg_as(s, 6, x->dtype);
    } else if (!arg_bool(s, 5, true)) {
        Node *ones = ir_constant(ir, x->dtype, plane_of(s, x, &w), number_of(x->dtype, 1));
        divisor = ir_reduce(ir, OP_ADD, windows(ir, ones, &w, (Number){0}), axes);
    } else if (!w.round_up) {
        divisor = ir_count(s->ir, all, axes);
    } else {
        UNSUPPORTED(s, "it counts padding and rounds the size up");
    }
    Node *sum = ir_squeeze(ir, ir_reduce(ir, OP_ADD, all, axes), axes);
    if (overlap(&w) <= MAX_OVERLAP)
        sum = with_pool_gradient(s, sum, x, &w, NULL);
    divisor = divisor->sizes.rank ? ir_squeeze(ir, divisor, axes) : divisor;
    return cast(s, op2(s, OP_DIV, sum, divisor), arg_tensor(s, 0)->dtype);
}

/* The means of `count` windows along dimension d, which may differ in size and overlap. */
static Node *uneven_means(CallSite *s, Node *x, int d, int64_t count) {
    Ir *ir = s->ir;
    const Expr *size = x->sizes.at[d];
    int after = x->sizes.rank - 1 - d;
    Node *whole = ir_size(ir, size);
    Node *before = mul(s, counting(ir, ir_int(ir, count), after + 1), whole);
    Node *start = opk(s, OP_DIV, before, (double)count);
    Node *last = opk(s, OP_DIV, opk(s, OP_SUB, op2(s, OP_ADD, before, whole), 1), (double)count);
    const Expr *longest = expr_plus(expr_ceil_div(expr_plus(size, -1), ir_int(ir, count)), 1);
    Node *places = op2(s, OP_ADD, start, counting(ir, longest, after));
    Node *all = windows_at(ir, x, d, clamp_index(ir, places, size));
    all = where(s, op2(s, OP_LE, places, last), all, like(s, all, 0));
    Node *length = cast(s, opk(s, OP_ADD, op2(s, OP_SUB, last, start), 1), x->dtype);
    return ir_squeeze(ir, op2(s, OP_DIV, ir_reduce(ir, OP_ADD, all, 2u << d), length), 2u << d);
}

static Node *adaptive_average_pool(CallSite *s) {
    Node *x = arg_float(s, 0);
    int rank = s->rule->variant, first = x->sizes.rank - rank;
    if (first < 1)
        INVALID(s, "the input must have over %d dimensions", rank);
    Amounts counts = arg_amounts(s, 1, rank, uniform(0), 1);
    Dims sizes = dims_range(&x->sizes, 0, first);
    Axes axes = 0;
    for (int d = 0; d < rank; d++) {
        if (!expr_is_multiple(x->sizes.at[first + d], counts.at[d]))
            x = uneven_means(s, x, first + d, counts.at[d]);
        dims_push(&sizes, ir_int(s->ir, counts.at[d]));
        axes |= 1u << sizes.rank;
        dims_push(&sizes, expr_over(x->sizes.at[first + d], counts.at[d]));
    }
    Node *average = ir_mean(s->ir, ir_reshape(s->ir, x, sizes), axes);
    return cast(s, ir_squeeze(s->ir, average, axes), arg_tensor(s, 0)->dtype);
}

const Rule pool_rules[] = {
    {"max_pool1d", 6, max_pool, .variant = 1},
    {"max_pool2d max_pool2d_with_indices", 6, max_pool, .variant = 2},
    {"max_pool3d max_pool3d_with_indices", 6, max_pool, .variant = 3},
    {"avg_pool2d", 7, average_pool, .variant = 2},
    {"avg_pool3d", 7, average_pool, .variant = 3},
    {"_adaptive_avg_pool2d", 2, adaptive_average_pool, .variant = 2},
    {"_adaptive_avg_pool3d", 2, adaptive_average_pool, .variant = 3},
    {0},
};
