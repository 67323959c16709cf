/* Makers of the nodes that change a gradient and no value. */
#include "daemon/compiler/ir/formula.h"

Node *ir_detach(Program *p, Node *x) {
    return ir_add(p, (Node){OP_DETACH, x->dtype, x->sizes, 1, &x});
}

Node *ir_derived(Program *p, Attributes with, int count, Node **operands) {
    return ir_add(
        p, (Node){OP_DERIVED, operands[0]->dtype, operands[0]->sizes, count, operands, with});
}

/* Operands: y, x, the slope, the gate. */
static Node *sloped(Pullback *d, int operand) {
    Node *const *of = d->node->operands;
    if (operand != 1)
        return operand ? NULL : d->g;
    Node *term = op2(d, OP_MUL, cast(d, d->g, of[2]->dtype), of[2]);
    return cast(d, where(d, of[3], term, like(d, term, 0)), of[1]->dtype);
}

Node *ir_slope(Program *p, Node *y, Node *x, Node *slope, Node *gate) {
    x = ir_expand(p, x, ir_broadcast_sizes(p, &x->sizes, &y->sizes));
    slope = slope ? slope : ir_constant(p, dtype_widened(x->dtype), x->sizes, (Number){.real = 1});
    gate = gate ? gate : ir_constant(p, BOOL, x->sizes, (Number){.integer = 1});
    Node *operands[] = {y, x, ir_expand(p, slope, x->sizes), gate};
    return ir_derived(p, (Attributes){.derivative = sloped}, 4, operands);
}
