/* Shorthand for formulas. The first argument is anything that has the program in a field `p`. */
#pragma once

#include "daemon/compiler/ir/ir.h"

#define op1(s, op, a) ir_pointwise((s)->p, op, a, NULL, NULL)
#define op2(s, op, a, b) ir_pointwise((s)->p, op, a, b, NULL)
#define opk(s, op, a, number) ir_with_number((s)->p, op, a, number, false)
#define kop(s, op, number, b) ir_with_number((s)->p, op, b, number, true)
#define mul(s, a, b) op2(s, OP_MUL, a, b)
#define where(s, condition, a, b) ir_pointwise((s)->p, OP_WHERE, condition, a, b)
#define like(s, other, number) ir_like((s)->p, other, number)
#define cast(s, x, dtype) ir_cast((s)->p, x, dtype)
#define widen(s, x) ir_widen((s)->p, x)

static inline Node *ir_with_number(Program *p, Op op, Node *x, double number, bool number_first) {
    Node *constant = ir_like(p, x, number);
    return ir_pointwise(p, op, number_first ? constant : x, number_first ? x : constant, NULL);
}

static inline Node *ir_widen(Program *p, Node *x) {
    return ir_cast(p, x, dtype_widened(x->dtype));
}

/* How many elements lie along the axes, in x's dtype. */
static inline Node *ir_count(Program *p, const Node *x, Axes axes) {
    Dims reduced = dims_select(&x->sizes, axes);
    return ir_cast(p, ir_size(p, dims_product(p->algebra, &reduced)), x->dtype);
}

static inline Node *ir_mean(Program *p, Node *x, Axes axes) {
    Node *sum = ir_reduce(p, OP_ADD, x, axes);
    return ir_pointwise(p, OP_DIV, sum, ir_count(p, x, axes), NULL);
}

/* 0 for NaN. */
static inline Node *ir_sign(Program *p, Node *x) {
    Node *above = ir_cast(p, ir_with_number(p, OP_LT, x, 0, true), x->dtype);
    Node *below = ir_cast(p, ir_with_number(p, OP_LT, x, 0, false), x->dtype);
    return ir_pointwise(p, OP_SUB, above, below, NULL);
}
