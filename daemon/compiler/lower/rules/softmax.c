/* Softmax and its logarithm. They stay in float32 or wider from input to result, and are
 * differentiated from the rounded result, which the next op usually keeps anyway. */
#include <math.h>

#include "daemon/compiler/lower/rule.h"

/* The operands of both: the result; x; and for the logarithm, its unrounded result. */

static Node *softmax_gradient(Pullback *d, int operand) {
    if (operand != 1)
        return NULL;
    Node *y = widen(d, d->node->operands[0]), *g = widen(d, d->g);
    Node *shared = ir_reduce(d->ir, OP_ADD, mul(d, g, y), d->node->with.axes);
    return mul(d, y, op2(d, OP_SUB, g, shared));
}

static Node *log_softmax_gradient(Pullback *d, int operand) {
    if (operand != 1)
        return NULL;
    Node *y = widen(d, d->node->operands[0]), *g = widen(d, d->g);
    return op2(d, OP_SUB, g,
               mul(d, op1(d, OP_EXP, y), ir_reduce(d->ir, OP_ADD, g, d->node->with.axes)));
}

Node *formula_softmax(const CallSite *s, Node *x, int dim, bool safe, DType dtype) {
    Node *top = ir_reduce(s->ir, OP_MAX, x, 1u << dim);
    Node *exp = formula_exp(s, op2(s, OP_SUB, x, top), dtype);
    Node *y = mul(s, exp, kop(s, OP_DIV, 1, ir_reduce(s->ir, OP_ADD, exp, 1u << dim)));
    if (safe)
        y = where(s, opk(s, OP_EQ, top, -INFINITY), like(s, x, 0), y);
    Attributes with = {.derivative = softmax_gradient, .position = safe, .axes = 1u << dim};
    return ir_derived(s->ir, with, 2, (Node *[]){cast(s, y, dtype), x});
}

bool formula_is_softmax(const Node *node, int dim) {
    return node->with.derivative == softmax_gradient && node->with.axes == 1u << dim;
}

bool formula_is_safe_softmax(const Node *node) {
    return node->with.position;
}

static Node *log_softmax(CallSite *s, Node *x, int dim, DType dtype) {
    Node *shifted = op2(s, OP_SUB, x, ir_reduce(s->ir, OP_MAX, x, 1u << dim));
    /* One term is exactly 1, and the errors of the others are lost in the rounding of the sum. */
    Node *terms = op1(s, x->dtype == F32 ? OP_QUICK_EXP : OP_EXP, shifted);
    Node *sum = ir_reduce(s->ir, OP_ADD, terms, 1u << dim);
    Node *y = op2(s, OP_SUB, shifted, op1(s, OP_LOG, sum));
    Attributes with = {.derivative = log_softmax_gradient, .axes = 1u << dim};
    return ir_derived(s->ir, with, 3, (Node *[]){cast(s, y, dtype), x, y});
}

bool formula_is_log_softmax(const Node *node, int dim, Node **logits, Node **logarithms) {
    while (node->op == OP_CAST && dtype_is_float(node->operands[0]->dtype))
        node = node->operands[0];
    if (node->with.derivative != log_softmax_gradient || node->with.axes != 1u << dim)
        return false;
    *logits = node->operands[1];
    *logarithms = node->operands[2];
    return true;
}

/* With TO_FLOAT, argument 2 is the flag `half_to_float` and not a dtype. */
enum { TO_FLOAT = 1, SAFE = 2, LOGARITHM = 4 };

static Node *softmax(CallSite *s) {
    DType own = arg_tensor(s, 0)->dtype;
    int variant = s->rule->variant;
    DType dtype = !(variant & TO_FLOAT) ? arg_dtype(s, 2, own) : arg_bool(s, 2, false) ? F32 : own;
    Node *x = arg_operand(s, 0, dtype);
    int dim = arg_dim(s, 1, x->sizes.rank, -1);
    return variant & LOGARITHM ? log_softmax(s, x, dim, dtype)
                               : formula_softmax(s, x, dim, variant & SAFE, dtype);
}

const Rule softmax_rules[] = {
    {"softmax.int", 3, softmax},
    {"_softmax", 3, softmax, .variant = TO_FLOAT},
    {"_safe_softmax", 3, softmax, .variant = SAFE},
    {"log_softmax.int", 3, softmax, .variant = LOGARITHM},
    {"_log_softmax", 3, softmax, .variant = LOGARITHM | TO_FLOAT},
    {0},
};
