/* Common subexpressions: a node that repeats an earlier one is replaced by it. */
#include <string.h>

#include "daemon/compiler/passes/passes.h"

typedef struct {
    Attributes with;
    int op, dtype;
    const void *parts[]; /* sizes, strides, a null, operands */
} Signature;

static bool is_unique(const Node *node) {
    return ir_has_effect(node) || (node->op == OP_COPY && node->with.purpose != COPY_LAYOUT);
}

static Node *merge(Ir *ir, Node *node, void *seen) {
    if (is_unique(node))
        return node;
    size_t count = 0, parts = 2 * (size_t)node->sizes.rank + 1 + (size_t)node->count;
    size_t bytes = sizeof(Signature) + parts * sizeof(void *);
    Signature *signature = arena_alloc(ir->arena, 1, bytes);
    memcpy(&signature->with, &node->with, sizeof node->with);
    signature->op = (int)node->op;
    signature->dtype = (int)node->dtype;
    for (int d = 0; d < node->sizes.rank; d++) {
        signature->parts[count++] = node->sizes.at[d];
        signature->parts[count++] = node->strides.at[d];
    }
    signature->parts[count++] = NULL;
    for (int i = 0; i < node->count; i++)
        signature->parts[count++] = node->operands[i];

    Node **twin = (Node **)table_slot(ir->arena, seen, signature, bytes);
    if (*twin && session_applies(ir->session, PASS_CSE, node->call))
        return *twin;
    return *twin = node;
}

void cse(Ir *ir) {
    Table seen = {0};
    ir_rewrite(ir, merge, &seen);
}
