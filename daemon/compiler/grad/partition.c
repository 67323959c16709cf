/* Splits the differentiated IR in two. Backward takes the symbols, the saved nodes and the
 * incoming gradients, and repeats each other node of forward just before it first needs it. */
#include <stdlib.h>

#include "daemon/compiler/grad/grad.h"

typedef struct {
    Ir *forward, *backward;
    bool *late;   /* by id: it depends on an incoming gradient */
    Node **twins; /* by id: the node in backward. A late node has none if it is known to be 0 */
} Split;

static bool *find_late(const Ir *ir) {
    bool *late = NEW_ARRAY(ir->arena, bool, ir->nodes.count);
    EACH (output, ir->outputs)
        if (output->tangent)
            late[output->tangent->id] = true;
    EACH (gradient, ir->gradients)
        late[gradient->node->id] = true;
    EACH (node, ir->nodes)
        for (int i = 0; i < node->count; i++)
            late[node->id] |= late[node->operands[i]->id] || node->op == OP_AFTER;
    return late;
}

static Node *add_import(Ir *ir, Import import) {
    int position = (int)ir->inputs.count;
    PUSH(ir->arena, ir->inputs, arena_copy(ir->arena, &import, sizeof import));
    if (import.scalar)
        return NULL;
    return ir_add(ir, (Node){OP_INPUT, import.dtype, import.sizes, .with.position = position,
                             .strides = import.strides});
}

static Node *hand_over(Split *s, Export export) {
    export.is_saved = true;
    PUSH(s->forward->arena, s->forward->outputs,
         arena_copy(s->forward->arena, &export, sizeof export));
    return add_import(s->backward,
                      (Import){export.dtype, export.sizes, export.strides, export.scalar});
}

static bool *find_mutated(const Ir *ir) {
    bool *mutated = NEW_ARRAY(ir->arena, bool, ir->inputs.count);
    EACH (mutation, ir->mutations)
        mutated[mutation->base] = true;
    EACH (output, ir->outputs)
        if (output->replaces_base)
            mutated[output->base] = true;
    return mutated;
}

static void save(Split *s, const Nodes *nodes, const bool *saved) {
    Ir *ir = s->forward;
    const bool *mutated = find_mutated(ir);
    for (size_t i = 0; i < ir->session->graph->n_symbols; i++)
        hand_over(s, (Export){GCD__OUTPUT__KIND__SCALAR, .scalar = ir->symbols[i]});
    EACH (node, *nodes) {
        if (!saved[node->id])
            continue;
        Node *kept = node;
        ir_follow(ir, node);
        if (node->op == OP_INPUT && mutated[node->with.position])
            kept = ir_copy(ir, node, node->strides, COPY_PRIVATE);
        else if (node->op != OP_INPUT && node->dtype)
            kept = ir_copy(ir, node, node->strides, COPY_SAVED);
        s->twins[node->id] = hand_over(
            s, (Export){.node = kept, node->dtype, node->sizes, node->strides, ir_int(ir, 0)});
    }
}

static void take_tangents(Split *s) {
    Ir *ir = s->forward;
    size_t number = 0;
    EACH (output, ir->outputs) {
        const Node *tangent = output->tangent;
        if (!tangent)
            continue;
        Import import = {tangent->dtype, tangent->sizes, tangent->strides};
        s->twins[tangent->id] = add_import(
            s->backward, ir->incoming[number++] ? import : (Import){.scalar = ir_int(ir, 0)});
        output->tangent = NULL;
    }
}

static int by_id(const void *a, const void *b) {
    return (*(Node *const *)a)->id - (*(Node *const *)b)->id;
}

/* `found` marks, by id, the nodes that this has ever listed. */
static void repeat_operands(Split *s, Node *node, bool *found) {
    Nodes missing = {0};
    PUSH(s->forward->arena, missing, node);
    EACH (user, missing) {
        for (int i = 0; i < user->count; i++) {
            Node *operand = user->operands[i];
            if (!s->late[operand->id] && !s->twins[operand->id] && !found[operand->id])
                PUSH(s->forward->arena, missing, operand);
            found[operand->id] = true;
        }
    }
    qsort(missing.at, missing.count, sizeof(Node *), by_id);
    for (size_t i = 0; i + 1 < missing.count; i++)
        ir_clone(s->backward, missing.at[i], s->twins);
}

/* Late nodes are linear in the incoming gradients, so those that none reaches are 0. */
static void move_late(Split *s, Node *node, bool *found) {
    bool reached = node->op == OP_COPY && node->with.purpose == COPY_OUTPUT;
    for (int i = 0; i < node->count; i++)
        reached |= s->late[node->operands[i]->id] && s->twins[node->operands[i]->id];
    if (!reached)
        return;
    repeat_operands(s, node, found);
    Node **operands = NEW_ARRAY(s->forward->arena, Node *, (size_t)node->count);
    ir_follow(s->backward, node);
    for (int i = 0; i < node->count; i++) {
        Node *twin = s->twins[node->operands[i]->id];
        if (!twin && node->op == OP_ADD) {
            s->twins[node->id] = s->twins[node->operands[!i]->id];
            return;
        }
        operands[i] = twin ? twin : ir_like(s->backward, node->operands[i], 0);
        if (node->op == OP_AFTER) {
            s->twins[node->id] = operands[0];
            return;
        }
    }
    Node twin = *node;
    twin.operands = operands;
    twin.count -= node->op == OP_OPAQUE; /* its AFTER */
    s->twins[node->id] = ir_add(s->backward, twin);
}

static Node *drop_late(Ir *ir, Node *node, void *late) {
    (void)ir;
    return ((const bool *)late)[node->id] ? NULL : node;
}

void partition(Ir *ir, Rehearsal *rehearse) {
    if (!ir->gradients.count)
        return;
    Nodes nodes = ir->nodes;
    Split s = {ir, ir_sibling(ir), find_late(ir), NEW_ARRAY(ir->arena, Node *, nodes.count)};
    ir->backward = s.backward;
    s.backward->is_backward = true;
    save(&s, &nodes, choose_saved(ir, s.late, rehearse));
    take_tangents(&s);
    bool *found = NEW_ARRAY(ir->arena, bool, nodes.count),
         *dropped = NEW_ARRAY(ir->arena, bool, ir->nodes.count);
    EACH (node, nodes) {
        if ((dropped[node->id] = s.late[node->id]))
            move_late(&s, node, found);
    }
    EACH (gradient, ir->gradients) {
        gradient->node =
            gradient->kind == GCD__OUTPUT__KIND__NONE ? NULL : s.twins[gradient->node->id];
        gradient->base = 0;
    }
    s.backward->outputs = ir->gradients;
    ir->gradients = (Exports){0};
    ir_rewrite(ir, drop_late, dropped);
}
