/* Convolution: by the host's library, by cuDNN, or else as a matrix product. */
#include "daemon/compiler/lower/window.h"

static bool has_channels_last(const Dims *strides) {
    return strides->rank > 3 && expr_is(strides->at[1], 1) &&
           !expr_is(strides->at[strides->rank - 1], 1);
}

static Order order_of_channels(const Dims *strides) {
    Order order = order_row_major();
    for (int i = 1; has_channels_last(strides) && i < strides->rank; i++)
        order.at[i] = i % (strides->rank - 1) + 1;
    return order;
}

/* Operands: the result, the input and the weight. The library gives all three one memory format. */
static Node *convolution_gradient(Pullback *d, int operand) {
    Node *output = d->node->operands[0], *step = output->operands[0];
    if (!operand)
        return NULL;
    if (!d->shared) {
        Gcd__Library *library = arena_copy(d->ir->arena, step->with.library, sizeof *library);
        library->backward = true;
        Node *operands[] = {ir_pin(d->ir, d->g, output->strides), step->operands[0],
                            step->operands[1]};
        d->shared = ir_library(d->ir, library, 3, operands);
    }
    const Node *x = d->node->operands[operand];
    return ir_result(d->ir, d->shared, operand - 1, x->dtype, x->sizes,
                     dims_dense(&x->sizes, order_of_channels(&output->strides)));
}

static Node *library_convolution(CallSite *s, const Window *w, int64_t groups, Layout result) {
    Arena *arena = s->ir->arena;
    Gcd__Library *library = MESSAGE(arena, library);
    Amounts lists[] = {w->stride, w->padding, w->dilation,
                       arg_amounts(s, 7, w->rank, uniform(0), 0)};
    ADD(arena, library, integers, arg_bool(s, 6, false));
    ADD(arena, library, integers, groups);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (int d = 0; d < w->rank; d++)
            ADD(arena, library, integers, lists[i].at[d]);
    /* The library would copy the input to the result's format, with a kernel of its own. */
    Node *x = arg_tensor(s, 0), *weight = arg_pinned(s, 1);
    x = has_channels_last(&result.strides)
            ? ir_pin(s->ir, x, dims_dense(&x->sizes, order_of_channels(&result.strides)))
            : arg_pinned(s, 0);
    Node *step = ir_library(s->ir, library, 2, (Node *[]){x, weight});
    Node *operands[] = {ir_result(s->ir, step, 0, result.dtype, result.sizes, result.strides),
                        arg_tensor(s, 0), arg_tensor(s, 1)};
    return ir_derived(s->ir, (Attributes){.derivative = convolution_gradient}, 3, operands);
}

static Node *as_image(Ir *ir, Node *x, Order order) {
    x = x->sizes.rank == 3 ? ir_unsqueeze(ir, x, 3) : x;
    return ir_copy(ir, x, dims_dense(&x->sizes, order), COPY_LAYOUT);
}

/* Whether the stated result can be that of the operands. */
static bool suits_cudnn(CallSite *s, const Node *x, const Node *weight, int64_t groups,
                        const Layout *result) {
    Ir *ir = s->ir;
    bool is_transposed = arg_bool(s, 6, false);
    const Expr *wide = (is_transposed ? result->sizes : x->sizes).at[1],
               *narrow = (is_transposed ? x->sizes : result->sizes).at[1];
    return ir->session->graph->cudnn && !s->lineage && dtype_is_float(x->dtype) &&
           weight->dtype == x->dtype && ir_numel(ir, x)->min > 0 && ir_numel(ir, weight)->min > 0 &&
           result->sizes.at[0] == x->sizes.at[0] &&
           wide == expr_times(weight->sizes.at[1], groups) && narrow == weight->sizes.at[0] &&
           expr_is_multiple(narrow, groups);
}

/* cuDNN takes two or three spatial dimensions. */
static Node *cudnn_convolution(CallSite *s, const Window *w, int64_t groups, Layout result) {
    Ir *ir = s->ir;
    Gcd__Convolution *step = MESSAGE(ir->arena, convolution);
    for (int d = 0; d < w->rank || d < 2; d++) {
        ADD(ir->arena, step, stride, d < w->rank ? (uint32_t)w->stride.at[d] : 1);
        ADD(ir->arena, step, padding, d < w->rank ? (uint32_t)w->padding.at[d] : 0);
        ADD(ir->arena, step, dilation, d < w->rank ? (uint32_t)w->dilation.at[d] : 1);
    }
    step->groups = (uint32_t)groups;
    step->transposed = arg_bool(s, 6, false);
    step->channels_last = has_channels_last(&result.strides);
    step->tf32 = ir->session->graph->tf32;
    Order order = order_of_channels(&result.strides);
    Node *operands[] = {as_image(ir, arg_tensor(s, 0), order),
                        as_image(ir, arg_tensor(s, 1), order)};
    Dims sizes = w->rank == 1 ? dims_join(&result.sizes, &DIMS(ir_int(ir, 1))) : result.sizes;
    Node *out = ir_add(ir, (Node){OP_CONVOLVE,
                                  operands[0]->dtype,
                                  sizes,
                                  2,
                                  operands,
                                  {.convolution = step},
                                  .strides = dims_dense(&sizes, order)});
    return ir_reshape(ir, out, result.sizes);
}

/* Each group's weights times the matrix whose columns are its windows. */
static Node *product_convolution(CallSite *s, Node *x, Node *weight, Window *w, int64_t groups) {
    Ir *ir = s->ir;
    if (arg_bool(s, 6, false))
        UNSUPPORTED(s, "a transposed convolution needs PyTorch or cuDNN");
    if (x->sizes.at[1] != expr_times(weight->sizes.at[1], groups) ||
        !expr_is_multiple(weight->sizes.at[0], groups))
        INVALID(s, "the channels of %s do not fit the weight %s", dims_text(ir->arena, &x->sizes),
                dims_text(ir->arena, &weight->sizes));
    Order order = order_row_major();
    for (int d = 0; d < w->rank; d++) {
        const Expr *size = weight->sizes.at[2 + d];
        if (!expr_is_constant(size) || size->min < 1 || size->min > MAX_AMOUNT)
            UNSUPPORTED(s, "the kernel's size is symbolic, 0 or too large");
        w->kernel.at[d] = size->min;
        order.at[2 + d] = 2 + w->rank + d;
        order.at[2 + w->rank + d] = 2 + d;
    }
    Node *all = windows(ir, x, w, (Number){0});
    Dims places = dims_range(&all->sizes, 2, 2 + w->rank);
    Dims taps = dims_range(&weight->sizes, 1, 2 + w->rank);
    const Expr *g = ir_int(ir, groups), *k = dims_product(ir->algebra, &taps), *n = x->sizes.at[0];
    Node *columns = ir_reshape(ir, ir_permute(ir, all, order),
                               DIMS(n, g, k, dims_product(ir->algebra, &places)));
    Node *rows = ir_reshape(ir, weight, DIMS(g, expr_div(weight->sizes.at[0], g), k));
    return ir_reshape(ir, formula_product(s, rows, columns, NULL),
                      dims_join(&DIMS(n, weight->sizes.at[0]), &places));
}

/* The bias is added apart, as in eager, where it fuses with what follows. */
static Node *convolution(CallSite *s) {
    Node *x = arg_tensor(s, 0), *weight = arg_tensor(s, 1), *bias = arg_optional(s, 2), *result;
    Window w = {weight->sizes.rank - 2};
    if (w.rank < 1 || w.rank > MAX_SPATIAL || x->sizes.rank != weight->sizes.rank)
        INVALID(s, "input and weight must have one rank, from 3 to 5");
    w.stride = arg_amounts(s, 3, w.rank, uniform(1), 1);
    w.padding = arg_amounts(s, 4, w.rank, uniform(0), 0);
    w.dilation = arg_amounts(s, 5, w.rank, uniform(1), 1);
    int64_t groups = arg_amounts(s, 8, 1, uniform(1), 1).at[0];
    Layout stated;
    bool is_stated = site_stated(s, &stated) && stated.sizes.rank == x->sizes.rank;
    if (is_stated && s->ir->session->options->hosted)
        result = library_convolution(s, &w, groups, stated);
    else if (is_stated && suits_cudnn(s, x, weight, groups, &stated))
        result = cudnn_convolution(s, &w, groups, stated);
    else
        result = product_convolution(s, x, weight, &w, groups);
    if (!bias)
        return result;
    Dims channels = dims_filled(w.rank + 1, ir_int(s->ir, 1));
    channels.at[0] = result->sizes.at[1];
    bias = widen(s, ir_reshape(s->ir, cast(s, bias, result->dtype), channels));
    return cast(s, op2(s, OP_ADD, widen(s, result), bias), result->dtype);
}

const Rule convolution_rules[] = {
    {"convolution", 9, convolution, .flags = IS_LIBRARY},
    {0},
};
