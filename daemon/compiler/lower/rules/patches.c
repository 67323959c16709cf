/* Ops that move an image's patches into its channels, and back. */
#include "daemon/compiler/lower/window.h"

/* The last dimensions of x, taken apart into `parts`, put in this order and joined as `joined`. */
static Node *regroup(Ir *ir, Node *x, int count, Dims parts, const int *order, Dims joined) {
    Dims batch = dims_range(&x->sizes, 0, x->sizes.rank - count), all = dims_join(&batch, &parts);
    Order whole = order_row_major();
    for (int k = 0; k < parts.rank; k++)
        whole.at[batch.rank + k] = batch.rank + order[k];
    return ir_reshape(ir, ir_permute(ir, ir_reshape(ir, x, all), whole),
                      dims_join(&batch, &joined));
}

static Dims last_sizes(CallSite *s, const Node *x, int count) {
    if (x->sizes.rank < count)
        INVALID(s, "the input must have %d dimensions or more", count);
    return dims_range(&x->sizes, x->sizes.rank - count, x->sizes.rank);
}

/* x, with the size of a dimension written as a multiple of `factor`. PyTorch has checked that a
 * symbolic size is one, which the algebra cannot tell. */
static Node *as_multiple(CallSite *s, Node *x, int dim, int64_t factor) {
    dim = site_wrap_dim(s, dim, x->sizes.rank);
    const Expr *size = x->sizes.at[dim];
    if (expr_is_constant(size) && !expr_is_multiple(size, factor))
        INVALID(s, "the size of dimension %d does not divide evenly", dim);
    return ir_slice(s->ir, x, dim, ir_int(s->ir, 0), expr_times(expr_over(size, factor), factor),
                    ir_int(s->ir, 1));
}

static Node *pixel_shuffle(CallSite *s) {
    int64_t factor = arg_amounts(s, 1, 1, uniform(0), 1).at[0];
    Node *x = as_multiple(s, arg_tensor(s, 0), -3, factor * factor);
    Dims image = last_sizes(s, x, 3);
    const Expr *side = ir_int(s->ir, factor), *channels = expr_over(image.at[0], factor * factor);
    return regroup(s->ir, x, 3, DIMS(channels, side, side, image.at[1], image.at[2]),
                   (int[]){0, 3, 1, 4, 2},
                   DIMS(channels, expr_mul(image.at[1], side), expr_mul(image.at[2], side)));
}

static Node *pixel_unshuffle(CallSite *s) {
    int64_t factor = arg_amounts(s, 1, 1, uniform(0), 1).at[0];
    Node *x = as_multiple(s, as_multiple(s, arg_tensor(s, 0), -2, factor), -1, factor);
    Dims image = last_sizes(s, x, 3);
    const Expr *side = ir_int(s->ir, factor);
    const Expr *rows = expr_div(image.at[1], side), *columns = expr_div(image.at[2], side);
    return regroup(s->ir, x, 3, DIMS(image.at[0], rows, side, columns, side),
                   (int[]){0, 2, 4, 1, 3},
                   DIMS(expr_times(image.at[0], factor * factor), rows, columns));
}

static Window read_patches(CallSite *s, int position) {
    return (Window){2, .kernel = arg_amounts(s, position, 2, uniform(0), 1),
                    .dilation = arg_amounts(s, position + 1, 2, uniform(0), 1),
                    .padding = arg_amounts(s, position + 2, 2, uniform(0), 0),
                    .stride = arg_amounts(s, position + 3, 2, uniform(0), 1)};
}

/* The image of these sizes in which each pixel is the sum of its copies in `all`, which is laid out
 * as windows() gives it. A pixel collects from the few windows that may hold it. */
static Node *overlay(Ir *ir, Node *all, Dims image, const Window *w) {
    const CallSite *s = &(CallSite){.ir = ir};
    int first = image.rank - 2;
    Dims sizes = dims_join(
        &image, &DIMS(ir_int(ir, window_overlap(w, 0)), ir_int(ir, window_overlap(w, 1))));
    Node *indices[MAX_DIMS], *holds = ir_constant(ir, BOOL, (Dims){0}, number_of(BOOL, 1));
    for (int k = 0; k < first; k++)
        indices[k] = ir_iota(ir, sizes, k);
    for (int k = 0; k < 2; k++) {
        double stride = (double)w->stride.at[k], dilation = (double)w->dilation.at[k];
        const Expr *count = all->sizes.at[first + k];
        Node *pixel = counting(ir, image.at[first + k], 3 - k);
        pixel = opk(s, OP_ADD, pixel, (double)w->padding.at[k]);
        Node *window = op2(s, OP_SUB, opk(s, OP_DIV, pixel, stride),
                           counting(ir, sizes.at[image.rank + k], 1 - k));
        Node *offset = op2(s, OP_SUB, pixel, opk(s, OP_MUL, window, stride));
        Node *tap = opk(s, OP_MIN, opk(s, OP_DIV, offset, dilation), (double)w->kernel.at[k] - 1);
        Node *held = clamp_index(ir, window, count);
        holds = op2(s, OP_AND, holds, op2(s, OP_EQ, held, window));
        holds = op2(s, OP_AND, holds, op2(s, OP_EQ, opk(s, OP_MUL, tap, dilation), offset));
        indices[first + k] = ir_check(ir, held, count);
        indices[image.rank + k] = ir_check(ir, tap, all->sizes.at[image.rank + k]);
    }
    Node *terms = widen(s, ir_gather(ir, all, sizes, indices));
    Node *sum = sum_away(ir, where(s, holds, terms, like(s, terms, 0)), 3u << image.rank);
    return cast(s, sum, all->dtype);
}

/* Operands: the windows and the image. */
static Node *windows_gradient(Pullback *d, int operand) {
    return operand ? overlay(d->ir, d->g, d->node->operands[1]->sizes, d->node->with.context)
                   : NULL;
}

/* Operands: the image and the windows. */
static Node *overlay_gradient(Pullback *d, int operand) {
    return operand ? windows(d->ir, d->g, d->node->with.context, (Number){0}) : NULL;
}

static Node *derived(CallSite *s, Node *y, Node *x, Derivative *derivative, const Window *w) {
    Attributes with = {.derivative = derivative, .context = arena_copy(s->ir->arena, w, sizeof *w)};
    return s->lineage ? ir_derived(s->ir, with, 2, (Node *[]){y, x}) : y;
}

static Node *unfold(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    const Expr *channels = last_sizes(s, x, 3).at[0];
    Window w = read_patches(s, 1);
    Node *all = derived(s, windows(s->ir, x, &w, (Number){0}), x, windows_gradient, &w);
    Dims parts = last_sizes(s, all, 5);
    return regroup(s->ir, all, 5, parts, (int[]){0, 3, 4, 1, 2},
                   DIMS(expr_times(channels, w.kernel.at[0] * w.kernel.at[1]),
                        expr_mul(parts.at[1], parts.at[2])));
}

static Node *fold(CallSite *s) {
    Ir *ir = s->ir;
    Node *x = arg_tensor(s, 0);
    Dims plane = arg_sizes(s, 1);
    Window w = read_patches(s, 2);
    if (plane.rank != 2 || !dtype_is_float(x->dtype))
        INVALID(s, "it needs floats, and the result's height and width");
    const Expr *channels = expr_over(last_sizes(s, x, 2).at[0], w.kernel.at[0] * w.kernel.at[1]);
    const Expr *high = ir_int(ir, w.kernel.at[0]), *wide = ir_int(ir, w.kernel.at[1]);
    const Expr *rows = window_count(ir, &w, 0, plane.at[0]);
    const Expr *columns = window_count(ir, &w, 1, plane.at[1]);
    Node *all = regroup(ir, x, 2, DIMS(channels, high, wide, rows, columns), (int[]){0, 3, 4, 1, 2},
                        DIMS(channels, rows, columns, high, wide));
    Dims image = dims_range(&all->sizes, 0, all->sizes.rank - 4);
    Node *y = overlay(ir, all, dims_join(&image, &plane), &w);
    return derived(s, y, all, overlay_gradient, &w);
}

const Rule patches_rules[] = {
    {"pixel_shuffle", 2, pixel_shuffle},
    {"pixel_unshuffle", 2, pixel_unshuffle},
    {"im2col", 5, unfold},
    {"col2im", 6, fold},
    {0},
};
