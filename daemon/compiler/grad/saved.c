/* Chooses what forward saves, so that the fewest bytes move. A saved node costs a read in backward,
 * and a write unless forward has it in memory anyway. Backward computes the rest again, but never
 * a reduction, a step, or what forward has in memory unless that is gated. So what it repeats is a
 * part of one forward kernel, and fuses as that did. In a region to recompute, it repeats all that
 * it can.
 *
 * Under a budget, costly work gets a price too, which falls until forward saves little enough.
 *
 * Each node is two vertices. Backward computes it if the first is with the sink, and needs it if
 * the second is. */
#include <math.h>

#include "common/plan/plan.h"
#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/grad/min_cut.h"

enum {
    OPS_PER_BYTE = 64,     /* arithmetic mostly hides behind memory, so it only breaks ties */
    REGION_PENALTY = 1024, /* saving inside a region to recompute is the last resort */
    FLOPS_PER_BYTE = 256,  /* of a matrix product */
    LIBRARY_PASSES = 8,    /* over its memory, for a step whose work is not known */
    PRICE_BITS = 12,       /* prices lie between 2^-12 and 2^12 */
    PRICE_TRIALS = 12,
};

static const int64_t most_elements = (int64_t)1 << 36; /* keeps sums of costs from overflowing */

static void clone_exports(Ir *trial, Exports *to, const Exports *from, Node **twins) {
    EACH (export, *from) {
        Export twin = {.base = export->base,
                       .node = export->node ? twins[export->node->id] : NULL,
                       .strides = export->strides};
        PUSH(trial->arena, *to, arena_copy(trial->arena, &twin, sizeof twin));
    }
}

/* A product's result, or a view of one, at which the pointwise work starts; or NULL. */
static const Node *find_product_beneath(const Node *x) {
    while (ir_class(x) == CLASS_POINTWISE)
        x = x->operands[x->count > 1 && x->operands[0]->op == OP_CONSTANT];
    return x->location.base && x->location.base->op == OP_MATMUL ? x : NULL;
}

/* As SwiGLU's result is. Its gradient reads both factors, so making it again costs one write. */
static bool is_gated(const Node *node) {
    const Node *x = node->op == OP_CAST ? node->operands[0] : node;
    if (x->op != OP_MUL)
        return false;
    const Node *gate = find_product_beneath(x->operands[0]),
               *value = find_product_beneath(x->operands[1]);
    return gate && value && gate != value;
}

/* Fuses a copy of forward, to learn what it would keep in memory if it saved nothing. */
static bool *find_stored(Ir *ir, const bool *in_forward, Rehearsal *rehearse) {
    Ir *trial = ir_sibling(ir);
    Session session = *ir->session;
    session.options = MESSAGE(ir->arena, options);
    trial->session = &session;
    trial->inputs = ir->inputs;
    Node **twins = NEW_ARRAY(ir->arena, Node *, ir->nodes.count);
    EACH (node, ir->nodes)
        if (in_forward[node->id])
            ir_clone(trial, node, twins);
    clone_exports(trial, &trial->outputs, &ir->outputs, twins);
    clone_exports(trial, &trial->mutations, &ir->mutations, twins);
    const Fusion *f = rehearse(trial);

    bool *stored = NEW_ARRAY(ir->arena, bool, ir->nodes.count);
    EACH (node, ir->nodes) {
        const Node *twin = twins[node->id];
        stored[node->id] = twin && ir_contains(trial, twin) && f->of[twin->id].escapes;
    }
    return stored;
}

/* What a region hands to the rest of forward is saved, or else each region would repeat all those
 * before it. So is what its policy keeps. */
static bool *find_region_ends(Ir *ir, const bool *in_forward) {
    bool *ends = NEW_ARRAY(ir->arena, bool, ir->nodes.count);
    const Graph *graph = ir->session->graph;
    EACH (node, ir->nodes) {
        const Call *call = (size_t)node->call < graph->n_calls ? graph->calls[node->call] : NULL;
        ends[node->id] |= in_forward[node->id] && call && call->region && call->kept;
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
    return class != CLASS_VIEW && class != CLASS_SOURCE && ir_has_value(node) && !node->is_virtual;
}

static bool can_repeat(const Node *node) {
    const Gcd__Library *library = node->with.library;
    bool draws = library && plan_library_draws(library);
    return node->op != OP_INPUT && node->op != OP_OPAQUE && node->op != OP_MUTATED && !draws;
}

static bool is_costly(const Node *node, bool stored) {
    OpClass class = ir_class(node);
    return class == CLASS_STEP || class == CLASS_MATRIX || class == CLASS_LOOP ||
           node->op == OP_SCATTER || (stored && can_save(node) && !is_gated(node));
}

static int64_t elements_of(const Ir *ir, const Node *node) {
    int64_t elements = expr_hint(dims_span(ir->algebra, &node->sizes, &node->strides));
    return elements < 0 ? 0 : elements < most_elements ? elements : most_elements;
}

static int64_t bytes_of(const Ir *ir, const Node *node) {
    return elements_of(ir, node) * dtype_info(node->dtype)->bytes;
}

/* The time that costly work takes, as bytes moved. */
static double work_of(const Ir *ir, const Node *node) {
    double bytes = (double)bytes_of(ir, node);
    for (int i = 0; i < node->count; i++)
        bytes += (double)bytes_of(ir, node->operands[i]);
    if (node->op != OP_MATMUL)
        return ir_class(node) == CLASS_STEP || node->op == OP_FLASH ? bytes * LIBRARY_PASSES
                                                                    : bytes;
    double terms = 0;
    for (int i = 0; i + 1 < node->count; i += 2)
        terms += (double)expr_hint(node->operands[i]->sizes.at[2]);
    return bytes + 2 * fmax(terms, 0) * (double)elements_of(ir, node) / FLOPS_PER_BYTE;
}

typedef struct {
    Ir *ir;
    const bool *late; /* by id, as are the rest */
    bool *read;       /* by backward itself */
    bool *wanted;     /* that, or an ancestor of such a node */
    bool *stored, *ends_region;
} Choice;

/* Of equal work, the earlier layers' is a little cheaper, so that they give way one by one. */
static int64_t price_of(const Ir *ir, const Node *node, double price) {
    double lateness = 1 + (double)node->id / (double)ir->nodes.count;
    return (int64_t)fmin(price * lateness * work_of(ir, node), (double)(most_elements << 4));
}

/* Whether it only gives backward another layout of what a kernel of forward stores. That kernel can
 * store both, where backward would need one more. */
static bool is_second_layout(const Choice *c, const Node *node) {
    if (node->op != OP_COPY || node->with.purpose != COPY_LAYOUT || c->stored[node->id])
        return false;
    const Location *from = &node->operands[0]->location;
    return from->base && ir_class(from->base) == CLASS_POINTWISE && c->stored[from->base->id] &&
           !from->base->region && bytes_of(c->ir, node) == bytes_of(c->ir, from->base) &&
           !dims_same_layout(&node->sizes, &node->strides, &from->strides);
}

static void add_node(Network *network, const Choice *c, const Node *node, double price) {
    Ir *ir = c->ir;
    int computed = FIRST_VERTEX + 2 * node->id, needed = computed + 1;
    bool stored = c->stored[node->id], in_memory = stored || ir_class(node) == CLASS_MEMORY;
    bool is_free = price && node->op == OP_INPUT;
    int64_t saving = 1 + (is_free ? 0 : bytes_of(ir, node) * (in_memory ? 1 : 2));
    bool is_second = !price && is_second_layout(c, node);
    bool in_region = node->region && !c->ends_region[node->id];
    bool is_priced = price && !node->region && is_costly(node, stored);
    bool repeats =
        can_repeat(node) &&
        (in_region || is_priced || (!is_costly(node, stored) && !(node->region && can_save(node))));
    if (repeats && can_save(node) && !price)
        repeats = session_applies(ir->session, PASS_RECOMPUTE, node->call);

    if (!repeats)
        network_add(network, SOURCE, computed, UNCUTTABLE);
    else if (is_priced)
        network_add(network, SOURCE, computed, price_of(ir, node, price));
    else if (is_second) /* a write and a read on either side; a tie keeps forward's memory low */
        network_add(network, SOURCE, computed, saving - 1);
    else if (can_save(node))
        network_add(network, SOURCE, computed, elements_of(ir, node) / OPS_PER_BYTE);
    network_add(network, computed, needed,
                !can_save(node)           ? UNCUTTABLE
                : in_region && !is_second ? saving * REGION_PENALTY
                                          : saving);
    for (int i = 0; repeats && i < node->count; i++)
        network_add(network, FIRST_VERTEX + 2 * node->operands[i]->id + 1, computed, UNCUTTABLE);
}

/* With a price of 0, backward repeats no costly work outside a region. */
static bool *cut(const Choice *c, double price) {
    Ir *ir = c->ir;
    size_t count = ir->nodes.count;
    Network network = network_new(ir->arena, FIRST_VERTEX + 2 * (int)count);
    EACH (node, ir->nodes)
        if (c->read[node->id])
            network_add(&network, FIRST_VERTEX + 2 * node->id + 1, SINK, UNCUTTABLE);
    EACH (node, ir->nodes)
        if (c->wanted[node->id] && !c->late[node->id])
            add_node(&network, c, node, price);
    const bool *with_source = network_cut(&network) + FIRST_VERTEX;
    bool *saved = NEW_ARRAY(ir->arena, bool, count);
    for (size_t i = 0; i < count; i++)
        saved[i] = with_source[2 * i] && !with_source[2 * i + 1];
    return saved;
}

static double bytes_saved(const Ir *ir, const bool *saved) {
    double bytes = 0;
    EACH (node, ir->nodes)
        bytes += saved[node->id] && node->op != OP_INPUT ? (double)bytes_of(ir, node) : 0;
    return bytes;
}

/* The budget runs from the least that can be saved to what is quickest, as PyTorch's does. */
static bool *cut_within_budget(const Choice *c, const bool *quickest) {
    double low = -PRICE_BITS, high = PRICE_BITS;
    bool *best = cut(c, exp2(low));
    double least = bytes_saved(c->ir, best), most = bytes_saved(c->ir, quickest);
    double budget = most - (most - least) * c->ir->session->graph->thrift / 100;
    for (int trial = 0; trial < PRICE_TRIALS; trial++) {
        double middle = (low + high) / 2;
        bool *saved = cut(c, exp2(middle)), fits = bytes_saved(c->ir, saved) <= budget;
        *(fits ? &low : &high) = middle;
        best = fits ? saved : best;
    }
    return best;
}

bool *choose_saved(Ir *ir, const bool *late, Rehearsal *rehearse) {
    size_t count = ir->nodes.count;
    bool *in_forward = NEW_ARRAY(ir->arena, bool, count);
    ir_mark_roots(ir, in_forward);
    for (size_t i = 0; i < count; i++)
        in_forward[i] &= !late[i];
    ir_mark_operands(ir, in_forward);
    Choice c = {ir,
                late,
                NEW_ARRAY(ir->arena, bool, count),
                NULL,
                find_stored(ir, in_forward, rehearse),
                find_region_ends(ir, in_forward)};
    EACH (node, ir->nodes)
        for (int i = 0; late[node->id] && i < node->count; i++)
            c.read[node->operands[i]->id] = !late[node->operands[i]->id];
    c.wanted = arena_copy(ir->arena, c.read, count * sizeof(bool));
    ir_mark_operands(ir, c.wanted);

    bool *quickest = cut(&c, 0);
    bool is_limited = ir->session->graph->thrift && session_applies(ir->session, PASS_RECOMPUTE, 0);
    return is_limited ? cut_within_budget(&c, quickest) : quickest;
}
