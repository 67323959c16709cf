/* What a rule may do at its call, besides giving its first result. */
#include "daemon/compiler/lower/rule.h"

void site_yield(CallSite *s, Node *result) {
    PUSH(s->ir->arena, s->later_results, result);
}

void site_write(CallSite *s, int position, Node *node, bool recorded) {
    Value *target = arg_value(s, position);
    const Layout *layout = &target->layout;
    if (dtype_info(node->dtype)->kind > dtype_info(layout->dtype)->kind)
        INVALID(s, "a result of %s cannot be written to %s", dtype_info(node->dtype)->name,
                dtype_info(layout->dtype)->name);
    node = ir_expand(s->ir, cast(s, node, layout->dtype), layout->sizes);
    PUSH(s->ir->arena, s->writes, ((Write){target, node, recorded, s->lineage}));
}

Node *site_slope(const CallSite *s, Node *y, Node *x, Node *slope, Node *gate) {
    return s->lineage && dtype_is_float(x->dtype)
               ? ir_slope(s->ir, ir_detach(s->ir, y), x, slope, gate)
               : y;
}

bool site_stated(const CallSite *s, Layout *layout) {
    if (s->call->n_types)
        *layout = layout_of_type(s->ir, s->call->types[0]);
    return s->call->n_types;
}
