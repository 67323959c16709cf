/* Makers of the nodes that change a gradient and no value. */
#include "daemon/compiler/ir/formula.h"

Node *ir_detach(Ir *ir, Node *x) {
    return ir_add(ir, (Node){OP_DETACH, x->dtype, x->sizes, 1, &x});
}

Node *ir_after(Ir *ir, Node *x, const Nodes *gradients) {
    Nodes operands = {0};
    PUSH(ir->arena, operands, x);
    EACH (gradient, *gradients)
        PUSH(ir->arena, operands, gradient);
    return ir_add(ir, (Node){OP_AFTER, x->dtype, x->sizes, (int)operands.count, operands.at});
}

Node *ir_derived(Ir *ir, Attributes with, int count, Node **operands) {
    return ir_add(
        ir, (Node){OP_DERIVED, operands[0]->dtype, operands[0]->sizes, count, operands, with});
}

/* Operands: y, x, the slope, the gate. */
static Node *sloped(Pullback *d, int operand) {
    Node *const *of = d->node->operands;
    if (operand != 1)
        return operand ? NULL : d->g;
    Node *term = op2(d, OP_MUL, cast(d, d->g, of[2]->dtype), of[2]);
    return cast(d, where(d, of[3], term, like(d, term, 0)), of[1]->dtype);
}

Node *ir_slope(Ir *ir, Node *y, Node *x, Node *slope, Node *gate) {
    x = ir_expand(ir, x, ir_broadcast_sizes(ir, &x->sizes, &y->sizes));
    slope = slope ? slope : ir_constant(ir, dtype_widened(x->dtype), x->sizes, (Number){.real = 1});
    gate = gate ? gate : ir_constant(ir, BOOL, x->sizes, (Number){.integer = 1});
    Node *operands[] = {y, x, ir_expand(ir, slope, x->sizes), gate};
    return ir_derived(ir, (Attributes){.derivative = sloped}, 4, operands);
}

bool ir_is_slope(const Node *node) {
    return node->with.derivative == sloped && dims_equal(&node->sizes, &node->operands[1]->sizes);
}
