/* Chooses what forward saves, so that the fewest bytes move. A saved node costs a read in backward,
 * and a write unless forward has it in memory anyway. Backward computes the rest again, but never
 * what forward has in memory, nor a reduction or a step: so what it repeats is a part of one
 * forward kernel, and fuses as that did. In a region to recompute, it repeats all that it can.
 *
 * Each node is two vertices. Backward computes it if the first is with the sink, and needs it if
 * the second is. */
#include "daemon/compiler/fuse/fuse.h"
#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/grad/min_cut.h"
#include "daemon/compiler/passes/passes.h"

enum {
    OPS_PER_BYTE = 64,     /* arithmetic mostly hides behind memory, so it only breaks ties */
    REGION_PENALTY = 1024, /* saving inside a region to recompute is the last resort */
};

static const int64_t most_elements = (int64_t)1 << 36; /* keeps sums of costs from overflowing */

static void clone_exports(Program *trial, Exports *to, const Exports *from, Node **twins) {
    EACH (export, *from) {
        Export twin = {.base = export->base,
                       .node = export->node ? twins[export->node->id] : NULL,
                       .strides = export->strides};
        PUSH(trial->arena, *to, arena_copy(trial->arena, &twin, sizeof twin));
    }
}

/* Fuses a copy of forward, to learn what it would keep in memory if it saved nothing. */
static bool *find_stored(Program *p, const bool *in_forward) {
    Program *trial = ir_sibling(p);
    Job job = *p->job;
    job.options = MESSAGE(p->arena, options);
    trial->job = &job;
    trial->inputs = p->inputs;
    Node **twins = NEW_ARRAY(p->arena, Node *, p->nodes.count);
    EACH (node, p->nodes)
        if (in_forward[node->id])
            ir_clone(trial, node, twins);
    clone_exports(trial, &trial->outputs, &p->outputs, twins);
    clone_exports(trial, &trial->mutations, &p->mutations, twins);
    make_writes(trial);
    place_operands(trial);
    elide_copies(trial);
    Fusion *f = choose_stored(trial);
    fuse(f);

    bool *stored = NEW_ARRAY(p->arena, bool, p->nodes.count);
    EACH (node, p->nodes) {
        const Node *twin = twins[node->id];
        stored[node->id] = twin && !twin->replacement && f->of[twin->id].escapes;
    }
    return stored;
}

/* What a region hands to the rest of forward is saved, or else each region would repeat all those
 * before it. */
static bool *find_region_ends(Program *p, const bool *in_forward) {
    bool *ends = NEW_ARRAY(p->arena, bool, p->nodes.count);
    EACH (node, p->nodes) {
        for (int i = 0; in_forward[node->id] && i < node->count; i++) {
            const Node *operand = node->operands[i];
            while (ir_is_transparent(operand))
                operand = operand->operands[0];
            ends[operand->id] |= operand->region != node->region;
        }
    }
    return ends;
}

static bool can_save(const Node *node) {
    OpClass class = ir_class(node);
    return class != CLASS_VIEW && class != CLASS_SOURCE &&
           (class != CLASS_STEP || node->op == OP_MATMUL);
}

static bool can_repeat(const Node *node) {
    const Gcd__Library *library = node->with.library;
    bool draws = library && library->n_reals && library->reals[0] != 0;
    return node->op != OP_INPUT && node->op != OP_OPAQUE && node->op != OP_MUTATED && !draws;
}

static bool is_costly(const Node *node, bool stored) {
    OpClass class = ir_class(node);
    return class == CLASS_STEP || class == CLASS_LOOP || node->op == OP_SCATTER ||
           (stored && can_save(node));
}

static void add_node(Network *network, Program *p, const Node *node, bool stored,
                     bool ends_region) {
    int computed = FIRST_VERTEX + 2 * node->id, needed = computed + 1;
    int64_t elements = expr_hint(dims_span(p->algebra, &node->sizes, &node->strides));
    elements = elements < 0 ? 0 : elements < most_elements ? elements : most_elements;
    bool in_memory = stored || ir_class(node) == CLASS_MEMORY;
    int64_t saving = 1 + elements * dtype_info(node->dtype)->bytes * (in_memory ? 1 : 2);
    bool in_region = node->region && !ends_region;
    bool repeats = can_repeat(node) &&
                   (in_region || (!is_costly(node, stored) && !(node->region && can_save(node))));
    if (repeats && can_save(node))
        repeats = job_applies(p->job, PASS_RECOMPUTE, node->call);

    if (!repeats || can_save(node))
        network_add(network, SOURCE, computed, repeats ? elements / OPS_PER_BYTE : UNCUTTABLE);
    network_add(network, computed, needed,
                !can_save(node) ? UNCUTTABLE
                : in_region     ? saving * REGION_PENALTY
                                : saving);
    for (int i = 0; repeats && i < node->count; i++)
        network_add(network, FIRST_VERTEX + 2 * node->operands[i]->id + 1, computed, UNCUTTABLE);
}

bool *choose_saved(Program *p, const bool *late) {
    size_t count = p->nodes.count;
    bool *in_forward = NEW_ARRAY(p->arena, bool, count), *wanted = NEW_ARRAY(p->arena, bool, count);
    ir_mark_roots(p, in_forward);
    ir_mark_operands(p, in_forward);
    bool *stored = find_stored(p, in_forward), *ends = find_region_ends(p, in_forward);

    Network network = network_new(p->arena, FIRST_VERTEX + 2 * (int)count);
    EACH (node, p->nodes) {
        for (int i = 0; late[node->id] && i < node->count; i++) {
            int id = node->operands[i]->id;
            if (!late[id] && !wanted[id])
                network_add(&network, FIRST_VERTEX + 2 * id + 1, SINK, UNCUTTABLE);
            wanted[id] = true;
        }
    }
    ir_mark_operands(p, wanted);
    EACH (node, p->nodes)
        if (wanted[node->id] && !late[node->id])
            add_node(&network, p, node, stored[node->id], ends[node->id]);

    const bool *with_source = network_cut(&network) + FIRST_VERTEX;
    bool *saved = NEW_ARRAY(p->arena, bool, count);
    for (size_t i = 0; i < count; i++)
        saved[i] = with_source[2 * i] && !with_source[2 * i + 1];
    return saved;
}
