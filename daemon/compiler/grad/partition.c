/* Splits the differentiated program in two. Backward takes the symbols, the saved nodes and the
 * incoming gradients, and repeats each other node of forward just before it first needs it. */
#include <stdlib.h>

#include "daemon/compiler/grad/grad.h"

typedef struct {
    Program *forward, *backward;
    bool *late;   /* by id: it depends on an incoming gradient */
    Node **twins; /* by id: the node in backward. A late node has none if it is known to be 0 */
} Split;

static bool *find_late(const Program *p) {
    bool *late = NEW_ARRAY(p->arena, bool, p->nodes.count);
    EACH (output, p->outputs)
        if (output->tangent)
            late[output->tangent->id] = true;
    EACH (gradient, p->gradients)
        late[gradient->node->id] = true;
    EACH (node, p->nodes)
        for (int i = 0; i < node->count; i++)
            late[node->id] |= late[node->operands[i]->id];
    return late;
}

static Node *add_import(Program *p, Import import) {
    int position = (int)p->inputs.count;
    PUSH(p->arena, p->inputs, arena_copy(p->arena, &import, sizeof import));
    if (import.scalar)
        return NULL;
    return ir_add(p, (Node){OP_INPUT, import.dtype, import.sizes, .with.position = position,
                            .strides = import.strides});
}

static Node *hand_over(Split *s, Export export) {
    export.is_saved = true;
    PUSH(s->forward->arena, s->forward->outputs,
         arena_copy(s->forward->arena, &export, sizeof export));
    return add_import(s->backward,
                      (Import){export.dtype, export.sizes, export.strides, export.scalar});
}

static bool *find_mutated(const Program *p) {
    bool *mutated = NEW_ARRAY(p->arena, bool, p->inputs.count);
    EACH (mutation, p->mutations)
        mutated[mutation->base] = true;
    EACH (output, p->outputs)
        if (output->replaces_base)
            mutated[output->base] = true;
    return mutated;
}

static void save(Split *s, const Nodes *nodes, const bool *saved) {
    Program *p = s->forward;
    const bool *mutated = find_mutated(p);
    for (size_t i = 0; i < p->job->graph->n_symbols; i++)
        hand_over(s, (Export){GCD__OUTPUT__KIND__SCALAR, .scalar = p->symbols[i]});
    EACH (node, *nodes) {
        if (!saved[node->id])
            continue;
        Node *kept = node;
        ir_follow(p, node);
        if (node->op == OP_INPUT && mutated[node->with.position])
            kept = ir_copy(p, node, node->strides, COPY_PRIVATE);
        else if (node->op != OP_INPUT && node->dtype)
            kept = ir_copy(p, node, node->strides, COPY_SAVED);
        s->twins[node->id] = hand_over(
            s, (Export){.node = kept, node->dtype, node->sizes, node->strides, ir_int(p, 0)});
    }
}

static void take_tangents(Split *s) {
    Program *p = s->forward;
    size_t number = 0;
    EACH (output, p->outputs) {
        const Node *tangent = output->tangent;
        if (!tangent)
            continue;
        Import import = {tangent->dtype, tangent->sizes, tangent->strides};
        s->twins[tangent->id] = add_import(
            s->backward, p->incoming[number++] ? import : (Import){.scalar = ir_int(p, 0)});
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
    }
    Node twin = *node;
    twin.operands = operands;
    s->twins[node->id] = ir_add(s->backward, twin);
}

static Node *drop_late(Program *p, Node *node, void *late) {
    (void)p;
    return ((const bool *)late)[node->id] ? NULL : node;
}

void partition(Program *p) {
    if (!p->gradients.count)
        return;
    Nodes nodes = p->nodes;
    Split s = {p, ir_sibling(p), find_late(p), NEW_ARRAY(p->arena, Node *, nodes.count)};
    p->backward = s.backward;
    s.backward->is_backward = true;
    save(&s, &nodes, choose_saved(p, s.late));
    take_tangents(&s);
    bool *found = NEW_ARRAY(p->arena, bool, nodes.count),
         *dropped = NEW_ARRAY(p->arena, bool, p->nodes.count);
    EACH (node, nodes) {
        if ((dropped[node->id] = s.late[node->id]))
            move_late(&s, node, found);
    }
    EACH (gradient, p->gradients) {
        gradient->node =
            gradient->kind == GCD__OUTPUT__KIND__NONE ? NULL : s.twins[gradient->node->id];
        gradient->base = 0;
    }
    s.backward->outputs = p->gradients;
    p->gradients = (Exports){0};
    ir_rewrite(p, drop_late, dropped);
}
