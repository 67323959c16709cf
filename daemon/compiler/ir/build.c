/* Makers of the nodes that compute something. */
#include "daemon/compiler/ir/ir.h"

Node *ir_constant(Program *p, DType dtype, Dims sizes, Number value) {
    return ir_add(p, (Node){OP_CONSTANT, dtype, sizes, .with.constant = value});
}

Node *ir_like(Program *p, const Node *other, double value) {
    return ir_constant(p, other->dtype, other->sizes, number_of(other->dtype, value));
}

Node *ir_size(Program *p, const Expr *size) {
    if (expr_is_constant(size))
        return ir_constant(p, I64, (Dims){0}, (Number){.integer = size->min});
    return ir_add(p, (Node){OP_SIZE, I64, .with.size = size});
}

Node *ir_iota(Program *p, Dims sizes, int dim) {
    return ir_add(p, (Node){OP_IOTA, I64, sizes, .with.position = dim});
}

Node *ir_cast(Program *p, Node *x, DType dtype) {
    if (x->dtype == dtype)
        return x;
    /* PyTorch reaches and leaves the 16-bit floats by way of float32, rounding twice. */
    bool is_short = dtype_widened(dtype) != dtype || dtype_widened(x->dtype) != x->dtype;
    if (is_short && x->dtype != F32 && dtype != F32)
        x = ir_cast(p, x, F32);
    return ir_add(p, (Node){OP_CAST, dtype, x->sizes, 1, &x});
}

Dims ir_broadcast_sizes(const Program *p, const Dims *a, const Dims *b) {
    Dims sizes = a->rank >= b->rank ? *a : *b;
    const Dims *other = a->rank >= b->rank ? b : a;
    for (int d = 0, skipped = sizes.rank - other->rank; d < other->rank; d++) {
        const Expr **size = &sizes.at[skipped + d];
        if (expr_is(*size, 1))
            *size = other->at[d];
        else if (*size != other->at[d] && !expr_is(other->at[d], 1))
            arena_fail(p->arena, ERROR_INVALID, "sizes %s and %s do not broadcast",
                       dims_text(p->arena, a), dims_text(p->arena, b));
    }
    return sizes;
}

Node *ir_pointwise(Program *p, Op op, Node *a, Node *b, Node *c) {
    const OpInfo *info = op_info(op);
    Node *operands[] = {a, b, c};
    int count = c ? 3 : b ? 2 : 1;
    DType dtype = operands[count - 1]->dtype;
    if (!(info->kinds >> dtype_info(dtype)->kind & 1))
        arena_fail(p->arena, ERROR_INVALID, "it does not take %s", dtype_info(dtype)->name);
    Dims sizes = a->sizes;
    for (int i = 1; i < count; i++)
        sizes = ir_broadcast_sizes(p, &sizes, &operands[i]->sizes);
    for (int i = 0; i < count; i++)
        operands[i] = ir_expand(p, operands[i], sizes);
    return ir_add(p, (Node){op, info->compares ? BOOL : dtype, sizes, count, operands});
}

Node *ir_check(Program *p, Node *index, const Expr *size) {
    index = ir_cast(p, index, I64);
    return ir_add(p, (Node){OP_CHECK, I64, index->sizes, 1, &index, .with.size = size});
}

Node *ir_gather(Program *p, Node *source, Dims sizes, Node **indices) {
    if (ir_numel(p, source)->min == 0 && !expr_is(dims_product(p->algebra, &sizes), 0))
        arena_fail(p->arena, ERROR_UNSUPPORTED, "it indexes a tensor that may be empty");
    Node *operands[1 + MAX_DIMS] = {source};
    for (int d = 0; d < source->sizes.rank; d++)
        operands[1 + d] = ir_expand(p, indices[d], sizes);
    return ir_add(p, (Node){OP_GATHER, source->dtype, sizes, 1 + source->sizes.rank, operands});
}

Node *ir_scatter(Program *p, Op combiner, Node *base, Node *values, Node **indices) {
    if (p->job->graph->deterministic && (dtype_is_float(base->dtype) || combiner == OP_COPY))
        arena_fail(p->arena, ERROR_UNSUPPORTED, "it would write in an order that varies");
    if (ir_numel(p, base)->min == 0 && !expr_is(ir_numel(p, values), 0))
        arena_fail(p->arena, ERROR_UNSUPPORTED, "it indexes a tensor that may be empty");
    Node *operands[2 + MAX_DIMS] = {base, values};
    for (int d = 0; d < base->sizes.rank; d++)
        operands[2 + d] = ir_expand(p, indices[d], values->sizes);
    return ir_add(p, (Node){OP_SCATTER,
                            base->dtype,
                            base->sizes,
                            2 + base->sizes.rank,
                            operands,
                            {.combiner = combiner}});
}

Node *ir_reduce(Program *p, Op combiner, Node *x, Axes axes) {
    Dims sizes = x->sizes;
    for (int d = 0; d < sizes.rank; d++) {
        if (expr_is(sizes.at[d], 1))
            axes &= ~(1u << d);
        if (axes_have(axes, d))
            sizes.at[d] = ir_int(p, 1);
    }
    if (!(axes &= axes_all(sizes.rank)))
        return x;
    return ir_add(p,
                  (Node){OP_REDUCE, x->dtype, sizes, 1, &x, {.axes = axes, .combiner = combiner}});
}

Node *ir_scan(Program *p, Op combiner, Node *x, int dim) {
    if (!x->sizes.rank || expr_is(x->sizes.at[dim], 1))
        return x;
    Attributes with = {.axes = 1u << dim, .combiner = combiner};
    return ir_add(p, (Node){OP_SCAN, x->dtype, x->sizes, 1, &x, with});
}

Node *ir_copy(Program *p, Node *x, Dims strides, CopyPurpose purpose) {
    return ir_add(
        p, (Node){OP_COPY, x->dtype, x->sizes, 1, &x, {.purpose = purpose}, .strides = strides});
}

Node *ir_pin(Program *p, Node *x, Dims strides) {
    Dims sizes = x->sizes;
    for (int d = 0; d < sizes.rank; d++)
        if (expr_is(strides.at[d], 0) && sizes.at[d]->min > 0)
            x = ir_slice(p, x, d, ir_int(p, 0), ir_int(p, 1), ir_int(p, 1));
    return ir_expand(p, ir_copy(p, x, strides, COPY_LAYOUT), sizes);
}

Node *ir_matmul(Program *p, Node *a, Node *b, Node *bias) {
    Dims sizes = DIMS(a->sizes.at[0], a->sizes.at[1], b->sizes.at[2]);
    return ir_add(p, (Node){OP_MATMUL, a->dtype, sizes, bias ? 3 : 2, (Node *[]){a, b, bias},
                            .strides = dims_dense(&sizes, order_row_major())});
}

Node *ir_library(Program *p, const Gcd__Library *library, int count, Node **operands) {
    return ir_add(p, (Node){OP_LIBRARY, .count = count, operands, {.library = library}});
}

Node *ir_result(Program *p, Node *step, int position, DType dtype, Dims sizes, Dims strides) {
    return ir_add(
        p, (Node){OP_RESULT, dtype, sizes, 1, &step, {.position = position}, .strides = strides});
}
