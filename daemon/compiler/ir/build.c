/* Makers of the nodes that compute something. */
#include "daemon/compiler/ir/ir.h"

Node *ir_constant(Ir *ir, DType dtype, Dims sizes, Number value) {
    return ir_add(ir, (Node){OP_CONSTANT, dtype, sizes, .with.constant = value});
}

Node *ir_like(Ir *ir, const Node *other, double value) {
    return ir_constant(ir, other->dtype, other->sizes, number_of(other->dtype, value));
}

Node *ir_size(Ir *ir, const Expr *size) {
    if (expr_is_constant(size))
        return ir_constant(ir, I64, (Dims){0}, (Number){.integer = size->min});
    return ir_add(ir, (Node){OP_SIZE, I64, .with.size = size});
}

Node *ir_iota(Ir *ir, Dims sizes, int dim) {
    return ir_add(ir, (Node){OP_IOTA, I64, sizes, .with.position = dim});
}

Node *ir_cast(Ir *ir, Node *x, DType dtype) {
    if (x->dtype == dtype)
        return x;
    /* PyTorch reaches and leaves the narrow floats by way of float32, rounding twice. */
    bool is_short = dtype_widened(dtype) != dtype || dtype_widened(x->dtype) != x->dtype;
    if (is_short && x->dtype != F32 && dtype != F32)
        x = ir_cast(ir, x, F32);
    return ir_add(ir, (Node){OP_CAST, dtype, x->sizes, 1, &x});
}

Dims ir_broadcast_sizes(const Ir *ir, const Dims *a, const Dims *b) {
    Dims sizes = a->rank >= b->rank ? *a : *b;
    const Dims *other = a->rank >= b->rank ? b : a;
    for (int d = 0, skipped = sizes.rank - other->rank; d < other->rank; d++) {
        const Expr **size = &sizes.at[skipped + d];
        if (expr_is(*size, 1))
            *size = other->at[d];
        else if (*size != other->at[d] && !expr_is(other->at[d], 1))
            arena_fail(ir->arena, ERROR_INVALID, "sizes %s and %s do not broadcast",
                       dims_text(ir->arena, a), dims_text(ir->arena, b));
    }
    return sizes;
}

Node *ir_pointwise(Ir *ir, Op op, Node *a, Node *b, Node *c) {
    const OpInfo *info = op_info(op);
    Node *operands[] = {a, b, c};
    int count = c ? 3 : b ? 2 : 1;
    DType dtype = operands[count - 1]->dtype;
    if (!(info->kinds >> dtype_info(dtype)->kind & 1))
        arena_fail(ir->arena, ERROR_INVALID, "it does not take %s", dtype_info(dtype)->name);
    Dims sizes = a->sizes;
    for (int i = 1; i < count; i++)
        sizes = ir_broadcast_sizes(ir, &sizes, &operands[i]->sizes);
    for (int i = 0; i < count; i++)
        operands[i] = ir_expand(ir, operands[i], sizes);
    return ir_add(ir, (Node){op, info->gives ? info->gives : dtype, sizes, count, operands});
}

Node *ir_check(Ir *ir, Node *index, const Expr *size) {
    index = ir_cast(ir, index, I64);
    return ir_add(ir, (Node){OP_CHECK, I64, index->sizes, 1, &index, .with.size = size});
}

Node *ir_gather(Ir *ir, Node *source, Dims sizes, Node **indices) {
    if (ir_numel(ir, source)->min == 0 && !expr_is(dims_product(ir->algebra, &sizes), 0))
        arena_fail(ir->arena, ERROR_UNSUPPORTED, "it indexes a tensor that may be empty");
    Node *operands[1 + MAX_DIMS] = {source};
    for (int d = 0; d < source->sizes.rank; d++)
        operands[1 + d] = ir_expand(ir, indices[d], sizes);
    return ir_add(ir, (Node){OP_GATHER, source->dtype, sizes, 1 + source->sizes.rank, operands});
}

Node *ir_scatter(Ir *ir, Op combiner, Node *base, Node *values, Node **indices) {
    if (ir->session->graph->deterministic && (dtype_is_float(base->dtype) || combiner == OP_COPY))
        arena_fail(ir->arena, ERROR_UNSUPPORTED, "it would write in an order that varies");
    if (ir_numel(ir, base)->min == 0 && !expr_is(ir_numel(ir, values), 0))
        arena_fail(ir->arena, ERROR_UNSUPPORTED, "it indexes a tensor that may be empty");
    Node *operands[2 + MAX_DIMS] = {base, values};
    for (int d = 0; d < base->sizes.rank; d++)
        operands[2 + d] = ir_expand(ir, indices[d], values->sizes);
    return ir_add(ir, (Node){OP_SCATTER,
                             base->dtype,
                             base->sizes,
                             2 + base->sizes.rank,
                             operands,
                             {.combiner = combiner}});
}

Node *ir_reduce(Ir *ir, Op combiner, Node *x, Axes axes) {
    Dims sizes = x->sizes;
    for (int d = 0; d < sizes.rank; d++) {
        if (expr_is(sizes.at[d], 1))
            axes &= ~(1u << d);
        if (axes_have(axes, d))
            sizes.at[d] = ir_int(ir, 1);
    }
    if (!(axes &= axes_all(sizes.rank)))
        return x;
    return ir_add(ir,
                  (Node){OP_REDUCE, x->dtype, sizes, 1, &x, {.axes = axes, .combiner = combiner}});
}

Node *ir_scan(Ir *ir, Op combiner, Node *x, int dim) {
    if (!x->sizes.rank || expr_is(x->sizes.at[dim], 1))
        return x;
    Attributes with = {.axes = 1u << dim, .combiner = combiner};
    return ir_add(ir, (Node){OP_SCAN, x->dtype, x->sizes, 1, &x, with});
}

Node *ir_sort(Ir *ir, Node *x, bool is_bitonic) {
    if (expr_is(x->sizes.at[1], 1))
        return x;
    Attributes with = {.axes = 1u << 1, .position = is_bitonic};
    return ir_add(ir, (Node){OP_SORT, I64, x->sizes, 1, &x, with});
}

Node *ir_copy(Ir *ir, Node *x, Dims strides, CopyPurpose purpose) {
    return ir_add(
        ir, (Node){OP_COPY, x->dtype, x->sizes, 1, &x, {.purpose = purpose}, .strides = strides});
}

Node *ir_write(Ir *ir, Node *x, int input, Location place) {
    Attributes with = {.position = input, .size = place.offset};
    return ir_add(ir, (Node){OP_WRITE, x->dtype, x->sizes, 1, &x, with, .strides = place.strides});
}

Node *ir_write_scattered(Ir *ir, const Node *scatter, int input, Location place) {
    const Node *x = scatter->operands[1];
    Indexed indexed = {scatter->sizes, place.strides};
    Attributes with = {.position = input,
                       .size = place.offset,
                       .indexed = arena_copy(ir->arena, &indexed, sizeof indexed),
                       .combiner = scatter->with.combiner};
    return ir_add(ir,
                  (Node){OP_WRITE, x->dtype, x->sizes, scatter->count - 1, scatter->operands + 1,
                         with, .strides = dims_dense(&x->sizes, ir_order(x))});
}

Node *ir_pin(Ir *ir, Node *x, Dims strides) {
    Dims sizes = x->sizes;
    for (int d = 0; d < sizes.rank; d++)
        if (expr_is(strides.at[d], 0) && sizes.at[d]->min > 0)
            x = ir_slice(ir, x, d, ir_int(ir, 0), ir_int(ir, 1), ir_int(ir, 1));
    return ir_expand(ir, ir_copy(ir, x, strides, COPY_LAYOUT), sizes);
}

Node *ir_matmul(Ir *ir, Node *a, Node *b, Node *bias) {
    Dims sizes = DIMS(a->sizes.at[0], a->sizes.at[1], b->sizes.at[2]);
    return ir_add(ir, (Node){OP_MATMUL, a->dtype, sizes, bias ? 3 : 2, (Node *[]){a, b, bias},
                             .strides = dims_dense(&sizes, order_row_major())});
}

Node *ir_library(Ir *ir, const Gcd__Library *library, int count, Node **operands) {
    return ir_add(ir, (Node){OP_LIBRARY, .count = count, operands, {.library = library}});
}

Node *ir_result(Ir *ir, Node *step, int position, DType dtype, Dims sizes, Dims strides) {
    return ir_add(
        ir, (Node){OP_RESULT, dtype, sizes, 1, &step, {.position = position}, .strides = strides});
}
