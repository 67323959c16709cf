/* The two things that change memory in place. Until now both were values like any other. */
#include "daemon/compiler/passes/passes.h"

/* A scatter adds into its first operand, and takes over that buffer. */
static Node *give_scatter_a_copy(Program *p, Node *node, void *context) {
    (void)context;
    if (node->op == OP_SCATTER)
        node->operands[0] = ir_copy(p, node->operands[0], node->strides, COPY_PRIVATE);
    return node;
}

/* Every new value is complete before the first input changes, so no write can disturb a read. Where
 * that is not needed, fusion puts copy and write in one kernel and the copy costs nothing. */
void make_writes(Program *p) {
    ir_rewrite(p, give_scatter_a_copy, NULL);
    p->origin = "copy";
    EACH (mutation, p->mutations) {
        p->call = mutation->node->call;
        mutation->node = ir_copy(p, mutation->node, mutation->strides, COPY_PRIVATE);
    }
    EACH (mutation, p->mutations) {
        Node *copy = mutation->node;
        p->call = copy->call;
        ir_add(p, (Node){OP_WRITE,
                         copy->dtype,
                         copy->sizes,
                         1,
                         &copy,
                         {.position = mutation->base},
                         .strides = p->inputs.at[mutation->base]->strides});
    }
    p->mutations = (Exports){0};
}
