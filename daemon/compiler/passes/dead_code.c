/* Drops the nodes that no output and no effect depends on. */
#include "daemon/compiler/passes/passes.h"

static Node *keep_if_live(Program *p, Node *node, void *live) {
    (void)p;
    return ((const bool *)live)[node->id] ? node : NULL;
}

void dead_code(Program *p) {
    bool *live = NEW_ARRAY(p->arena, bool, p->nodes.count);
    ir_mark_roots(p, live);
    EACH (output, p->outputs) {
        if (output->primal)
            live[output->primal->id] = true;
        if (output->tangent)
            live[output->tangent->id] = true;
    }
    EACH (gradient, p->gradients)
        if (gradient->node)
            live[gradient->node->id] = true;
    for (size_t i = p->nodes.count; i-- > 0;) {
        const Node *node = p->nodes.at[i];
        live[i] = live[i] || !job_applies(p->job, PASS_DEAD_CODE, p->nodes.at[i]->call);
        for (int k = 0; live[i] && k < node->count; k++)
            live[node->operands[k]->id] = true;
    }
    ir_rewrite(p, keep_if_live, live);
}
