/* What kind of loop a reduction, a scan or a sort needs. */
#include "daemon/compiler/fuse/fusion.h"

const Expr *reduction_length(const Ir *ir, const Node *node) {
    Dims along = dims_select(&node->operands[0]->sizes, node->with.axes);
    return dims_product(ir->algebra, &along);
}

bool fills_rows(const Node *node) {
    return node->op == OP_SCAN || node->op == OP_SORT;
}

bool needs_rows(const Ir *ir, const Node *node) {
    if (node->op != OP_REDUCE)
        return fills_rows(node);
    const Expr *length = reduction_length(ir, node);
    return !expr_is_constant(length) || length->min > MAX_UNROLLED;
}

bool runs_along_rows(const Node *x, Axes axes) {
    Order order = ir_order(x);
    int i = x->sizes.rank - 1;
    while (i > 0 && expr_is(x->sizes.at[order.at[i]], 1))
        i--;
    return axes_have(axes, order.at[i]);
}

bool reduces_rows(const Node *node) {
    return runs_along_rows(node->operands[0], node->with.axes);
}

bool scatters(const Node *node) {
    return node->op == OP_SCATTER || (node->with.indexed && node->with.combiner != OP_COPY);
}
