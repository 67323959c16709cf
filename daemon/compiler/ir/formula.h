/* Shorthand for formulas. The first argument is anything that has the IR in a field `ir`. */
#pragma once

#include "daemon/compiler/ir/ir.h"

#define op1(s, op, a) ir_pointwise((s)->ir, op, a, NULL, NULL)
#define op2(s, op, a, b) ir_pointwise((s)->ir, op, a, b, NULL)
#define opk(s, op, a, number) ir_with_number((s)->ir, op, a, number, false)
#define kop(s, op, number, b) ir_with_number((s)->ir, op, b, number, true)
#define mul(s, a, b) op2(s, OP_MUL, a, b)
#define where(s, condition, a, b) ir_pointwise((s)->ir, OP_WHERE, condition, a, b)
#define like(s, other, number) ir_like((s)->ir, other, number)
#define cast(s, x, dtype) ir_cast((s)->ir, x, dtype)
#define widen(s, x) ir_widen((s)->ir, x)

static inline Node *ir_with_number(Ir *ir, Op op, Node *x, double number, bool number_first) {
    Node *constant = ir_like(ir, x, number);
    return ir_pointwise(ir, op, number_first ? constant : x, number_first ? x : constant, NULL);
}

static inline Node *ir_widen(Ir *ir, Node *x) {
    return ir_cast(ir, x, dtype_widened(x->dtype));
}

/* How many elements lie along the axes, in x's dtype. */
static inline Node *ir_count(Ir *ir, const Node *x, Axes axes) {
    Dims reduced = dims_select(&x->sizes, axes);
    return ir_cast(ir, ir_size(ir, dims_product(ir->algebra, &reduced)), x->dtype);
}

static inline Node *ir_mean(Ir *ir, Node *x, Axes axes) {
    Node *sum = ir_reduce(ir, OP_ADD, x, axes);
    return ir_pointwise(ir, OP_DIV, sum, ir_count(ir, x, axes), NULL);
}

/* 0 for NaN. */
static inline Node *ir_sign(Ir *ir, Node *x) {
    Node *above = ir_cast(ir, ir_with_number(ir, OP_LT, x, 0, true), x->dtype);
    Node *below = ir_cast(ir, ir_with_number(ir, OP_LT, x, 0, false), x->dtype);
    return ir_pointwise(ir, OP_SUB, above, below, NULL);
}
