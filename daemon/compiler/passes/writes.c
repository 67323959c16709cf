/* The scatters and mutations that write_in_place() has left: each works on a whole copy. */
#include "daemon/compiler/passes/passes.h"

/* A scatter adds into its first operand, and takes over that buffer. */
static Node *give_scatter_a_copy(Ir *ir, Node *node, void *context) {
    (void)context;
    if (node->op == OP_SCATTER)
        node->operands[0] = ir_copy(ir, node->operands[0], node->strides, COPY_PRIVATE);
    return node;
}

/* Every new value is complete before the first input changes, so no write can disturb a read. Where
 * that is not needed, fusion puts copy and write in one kernel and the copy costs nothing. */
void make_writes(Ir *ir) {
    ir_rewrite(ir, give_scatter_a_copy, NULL);
    ir->origin = "copy";
    EACH (mutation, ir->mutations) {
        ir->call = mutation->node->call;
        mutation->node = ir_copy(ir, mutation->node, mutation->strides, COPY_PRIVATE);
    }
    EACH (mutation, ir->mutations) {
        Import *input = ir->inputs.at[mutation->base];
        ir->call = mutation->node->call;
        input->is_written = true;
        ir_write(ir, mutation->node, mutation->base,
                 (Location){NULL, input->strides, ir_int(ir, 0)});
    }
    ir->mutations = (Exports){0};
}
