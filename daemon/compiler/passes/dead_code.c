/* Drops the nodes that no output and no effect depends on. */
#include "daemon/compiler/passes/passes.h"

static Node *keep_if_live(Ir *ir, Node *node, void *live) {
    (void)ir;
    return ((const bool *)live)[node->id] ? node : NULL;
}

void dead_code(Ir *ir) {
    bool *live = NEW_ARRAY(ir->arena, bool, ir->nodes.count);
    ir_mark_roots(ir, live);
    EACH (output, ir->outputs) {
        if (output->primal)
            live[output->primal->id] = true;
        if (output->tangent)
            live[output->tangent->id] = true;
    }
    EACH (gradient, ir->gradients)
        if (gradient->node)
            live[gradient->node->id] = true;
    for (size_t i = ir->nodes.count; i-- > 0;) {
        const Node *node = ir->nodes.at[i];
        live[i] = live[i] || !session_applies(ir->session, PASS_DEAD_CODE, ir->nodes.at[i]->call);
        for (int k = 0; live[i] && k < node->count; k++)
            live[node->operands[k]->id] = true;
    }
    ir_rewrite(ir, keep_if_live, live);
}
