/* A Triton kernel writes to private copies of its operands. Most of those need no kernel of their
 * own: one of an uninitialized tensor is just new memory, and one of a step's result that nothing
 * else reads can be that result itself. */
#include "common/graph/graph.h"
#include "daemon/compiler/passes/passes.h"

static int *count_uses(const Ir *ir) {
    int *uses = NEW_ARRAY(ir->arena, int, ir->nodes.count);
    EACH (output, ir->outputs)
        if (output->node)
            uses[output->node->id]++;
    EACH (node, ir->nodes)
        for (int i = 0; i < node->count; i++)
            uses[node->operands[i]->id]++;
    return uses;
}

static bool is_only_use(const int *uses, const Node *x) {
    for (; uses[x->id] == 1; x = x->operands[0])
        if (ir_class(x) != CLASS_VIEW)
            return true;
    return false;
}

/* Other nodes are computed by the copy's own kernel, or lie in memory that is not the plan's. */
static bool can_lend(Ir *ir, const int *uses, const Node *copy) {
    const Location *at = &copy->operands[0]->location;
    return at->base && (at->base->op == OP_MATMUL || at->base->op == OP_MUTATED) &&
           expr_is(at->offset, 0) && dims_same_layout(&copy->sizes, &copy->strides, &at->strides) &&
           ir_numel(ir, copy) == ir_numel(ir, at->base) && is_only_use(uses, copy->operands[0]);
}

/* `written` has, by the id of each copy that can go, its MUTATED. */
static Node *lend(Ir *ir, Node *node, void *written) {
    const Node *mutated = ((Node **)written)[node->id];
    if (!mutated || !session_applies(ir->session, PASS_ELIDE_COPIES, node->call))
        return node;
    bool is_blank = mutated->with.position;
    return ir_add(ir, (Node){is_blank ? OP_BLANK : OP_ALIAS, node->dtype, node->sizes, !is_blank,
                             node->operands, .strides = node->strides});
}

void lend_buffers(Ir *ir) {
    const int *uses = count_uses(ir);
    Node **written = NEW_ARRAY(ir->arena, Node *, ir->nodes.count);
    EACH (node, ir->nodes)
        if (node->op == OP_MUTATED && op_is_triton(node->operands[0]->with.opaque->op) &&
            (node->with.position || can_lend(ir, uses, node->operands[1])))
            written[node->operands[1]->id] = node;
    ir_rewrite(ir, lend, written);
}
