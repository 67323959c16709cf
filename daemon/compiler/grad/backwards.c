/* The backwards that a graph spells out. Unlike a primitive's derivative, one need not be linear in
 * its gradients, and may have opaque steps. So AFTER marks tie all its work to their arrival. */
#include "daemon/compiler/grad/grad.h"

static noreturn void refuse_escape(Ir *ir) {
    arena_fail(ir->arena, ERROR_INVALID, "a value of a backward is used outside it");
}

static const Backward *owner_of(const Backwards *b, const Node *node) {
    return node && (size_t)node->id < b->count ? b->owners[node->id] : NULL;
}

static const Backward *find_owner(Backwards *b, const Node *node) {
    const Backward *owner = node->op == OP_OPAQUE    ? node->with.opaque->backward
                            : node->op == OP_DERIVED ? NULL
                                                     : node->with.backward;
    bool is_settled = owner || node->op == OP_OPAQUE;
    int count = node->op == OP_DERIVED && node->with.backward ? 1 : node->count;
    for (int i = 0; i < count; i++) {
        const Backward *other = owner_of(b, node->operands[i]);
        bool is_source =
            owner && node->op == OP_OUTGOING && i >= owner->results && !((i - owner->results) % 2);
        if (other && (is_source || (is_settled && other != owner)))
            refuse_escape(b->ir);
        owner = other ? other : owner;
        is_settled |= owner != NULL;
    }
    return owner;
}

static void check_exports(const Backwards *b, const Exports *exports) {
    EACH (export, *exports)
        if (owner_of(b, export->node) || owner_of(b, export->primal))
            refuse_escape(b->ir);
}

Backwards backwards_find(Ir *ir) {
    size_t count = ir->nodes.count;
    Backwards b = {ir, count, NEW_ARRAY(ir->arena, const Backward *, count),
                   NEW_ARRAY(ir->arena, Node *, count)};
    EACH (node, ir->nodes) {
        b.owners[node->id] = find_owner(&b, node);
        b.twins[node->id] = node;
    }
    check_exports(&b, &ir->outputs);
    check_exports(&b, &ir->mutations);
    return b;
}

static void repeat(Backwards *b, const Node *node, const Nodes *arrived) {
    Ir *ir = b->ir;
    ir_follow(ir, node);
    if (node->op == OP_INCOMING) {
        Node *g = node->with.backward->arrived[node->with.position];
        b->twins[node->id] = ir_after(ir, g ? g : ir_like(ir, node, 0), arrived);
        return;
    }
    Nodes operands = {0};
    for (int i = 0; i < node->count; i++)
        PUSH(ir->arena, operands, b->twins[node->operands[i]->id]);
    if (node->op == OP_OPAQUE)
        PUSH(ir->arena, operands, ir_after(ir, arrived->at[0], arrived));
    Node twin = *node;
    twin.count = (int)operands.count;
    twin.operands = operands.at;
    b->twins[node->id] = ir_add(ir, twin);
}

Node **backwards_run(Backwards *b, const Node *outgoing) {
    Ir *ir = b->ir;
    const Backward *backward = outgoing->with.backward;
    Node **terms = NEW_ARRAY(ir->arena, Node *, (size_t)outgoing->count);
    Nodes arrived = {0};
    for (int i = 0; i < backward->results; i++)
        if (backward->arrived[i])
            PUSH(ir->arena, arrived, backward->arrived[i]);
    if (!arrived.count)
        return terms;
    for (int id = outgoing->operands[0]->id; id < outgoing->id; id++)
        if (b->owners[id] == backward)
            repeat(b, ir->nodes.at[id], &arrived);
    ir_follow(ir, outgoing);
    for (int i = backward->results; i < outgoing->count; i += 2)
        terms[i] = ir_after(ir, b->twins[outgoing->operands[i + 1]->id], &arrived);
    return terms;
}

bool backwards_own(const Backwards *b, const Node *node) {
    return owner_of(b, node);
}
