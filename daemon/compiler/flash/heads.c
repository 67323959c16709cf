/* Undoes the repeating of heads that several queries share. */
#include "daemon/compiler/flash/flash.h"

/* Only the graph's own broadcast counts, since that sums the copies' gradients too. */
static Node *each_head_once(Ir *ir, Node *x) {
    Node *spread = x->op == OP_RESHAPE ? x->operands[0] : x;
    const Expr *head = expr_mul(x->sizes.at[2], x->sizes.at[3]), *inner = ir_int(ir, 1);
    if (spread->op != OP_VIEW || !expr_is_constant(x->sizes.at[1]))
        return x;
    for (int d = spread->sizes.rank; d-- > 0; inner = expr_mul(inner, spread->sizes.at[d])) {
        const Expr *copies = spread->sizes.at[d];
        if (inner == head && expr_is(spread->with.map->step.at[d], 0) && expr_is_constant(copies) &&
            copies->min > 1 && x->sizes.at[1]->min % copies->min == 0) {
            Dims once = spread->sizes, sizes = x->sizes;
            once.at[d] = ir_int(ir, 1);
            sizes.at[1] = expr_over(sizes.at[1], copies->min);
            return ir_reshape(ir, ir_view(ir, spread->operands[0], once, *spread->with.map), sizes);
        }
    }
    return x;
}

bool flash_distinct_heads(Ir *ir, Node **key, Node **value) {
    Node *k = each_head_once(ir, *key), *v = each_head_once(ir, *value);
    if (k == *key || v == *value || k->sizes.at[1] != v->sizes.at[1])
        return false;
    *key = k;
    *value = v;
    return true;
}
