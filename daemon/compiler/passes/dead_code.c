/* Drops the nodes that no output and no effect depends on. */
#include "daemon/compiler/passes/passes.h"

static Node *keep_if_live(Program *p, Node *node, void *live) {
    (void)p;
    return ((const bool *)live)[node->id] ? node : NULL;
}

void dead_code(Program *p) {
    bool *live = NEW_ARRAY(p->arena, bool, p->nodes.count);
    EACH (output, p->outputs)
        if (output->node)
            live[output->node->id] = true;
    for (size_t i = p->nodes.count; i-- > 0;) {
        const Node *node = p->nodes.at[i];
        /* An opaque step delivers all its results, wanted or not. */
        live[i] = live[i] || ir_has_effect(node) || node->op == OP_RESULT ||
                  !job_applies(p->job, PASS_DEAD_CODE);
        for (int k = 0; live[i] && k < node->count; k++)
            live[node->operands[k]->id] = true;
    }
    ir_rewrite(p, keep_if_live, live);
}
