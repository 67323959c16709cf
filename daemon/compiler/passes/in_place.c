/* A mutated input whose new value is its old one with some parts replaced gets just those parts
 * written. So does one that an opaque step writes to, which is then handed the input itself.
 *
 * The nodes that lead from the old value to the new each get a *home*: the place in the input where
 * their elements lie, from one write until the next. Whatever would read a home after that reads a
 * copy, which is made just before. */
#include <limits.h>

#include "daemon/compiler/fuse/fusion.h"
#include "daemon/compiler/passes/passes.h"

enum {
    MAX_DEPTH = 4096,
    FEW_WRITES = 2,
    BYTES_PER_LAUNCH = 1 << 20, /* rewriting this much takes about as long as another launch */
};

typedef struct {
    Node *node;
    Location at; /* its base is the input */
    int version; /* how many writes come before */
    bool writes; /* else its piece has written it already */
} Home;

/* One input's homes, in the order of the IR. */
typedef struct {
    Ir *ir;
    Home **home_of; /* by id */
    LIST(Home *) homes;
} Trail;

/* An opaque step writes before its MUTATED says so. */
static Node *writer_of(const Home *home) {
    return home->node->op == OP_MUTATED ? home->node->operands[0] : home->node;
}

static Home *latest(const Trail *t) {
    return t->homes.at[t->homes.count - 1];
}

static bool add_home(Trail *t, Node *node, Location at, bool writes) {
    Home home = {node, at, t->homes.count ? latest(t)->version + writes : 0, writes};
    if (t->home_of[node->id] || (t->homes.count && writer_of(&home)->id <= latest(t)->node->id))
        return false;
    PUSH(t->ir->arena, t->homes,
         t->home_of[node->id] = arena_copy(t->ir->arena, &home, sizeof home));
    return true;
}

static void retreat(Trail *t, size_t count) {
    while (t->homes.count > count)
        t->home_of[t->homes.at[--t->homes.count]->node->id] = NULL;
}

/* Where the input holds the node after the latest write. There is no base if it does not. */
static Location find(const Trail *t, const Node *node, int depth) {
    const Home *home = t->home_of[node->id];
    if (home)
        return home->version == latest(t)->version && home->at.base == latest(t)->at.base
                   ? home->at
                   : (Location){0};
    if ((node->op != OP_VIEW && node->op != OP_RESHAPE) || depth > MAX_DEPTH)
        return (Location){0};
    const Node *source = node->operands[0];
    Location from = find(t, source, depth + 1);
    return !from.base            ? from
           : node->op == OP_VIEW ? location_select(t->ir, from, node->with.map)
                                 : location_reshape(t->ir, from, &source->sizes, &node->sizes);
}

/* Whether writes in place can leave the node at that location. If so they are added. */
static bool settle(Trail *t, Node *node, Location at, int depth) {
    Ir *ir = t->ir;
    Location found = find(t, node, depth);
    if (found.base)
        return at.base && found.offset == at.offset &&
               dims_same_layout(&node->sizes, &found.strides, &at.strides);
    if (!at.base || !node->count || ++depth > MAX_DEPTH)
        return false;
    Node *old = node->operands[0];
    switch (node->op) {
    case OP_RESHAPE:
        return settle(t, old, location_reshape(ir, at, &node->sizes, &old->sizes), depth);
    case OP_VIEW: {
        if (ir_numel(ir, node) != ir_numel(ir, old) ||
            !map_is_injective(node->with.map, &node->sizes))
            return false;
        Map back = map_invert(ir, node->with.map, &node->sizes);
        return settle(t, old, location_select(ir, at, &back), depth);
    }
    case OP_UPDATE: {
        if (!settle(t, old, at, depth))
            return false;
        size_t before = t->homes.count;
        bool is_written =
            settle(t, node->operands[1], location_select(ir, at, node->with.map), depth);
        if (!is_written)
            retreat(t, before);
        return (!is_written || t->homes.count > before) && add_home(t, node, at, !is_written);
    }
    case OP_SCATTER: return settle(t, old, at, depth) && add_home(t, node, at, true);
    case OP_MUTATED: {
        Node *given = node->operands[1]->operands[0];
        return settle(t, given, at, depth) && find(t, given, depth).base &&
               add_home(t, node, at, true);
    }
    default: return false;
    }
}

/* Many small updates are one kernel if the whole input is rewritten, and one each in place. */
static bool pays(const Trail *t, const Node *input) {
    int64_t bytes = expr_hint(ir_numel(t->ir, input)) * dtype_info(input->dtype)->bytes;
    EACH (home, t->homes)
        if (home->node->op == OP_SCATTER || home->node->op == OP_MUTATED)
            return true;
    int writes = latest(t)->version;
    return writes && (writes <= FEW_WRITES || bytes / writes >= BYTES_PER_LAUNCH);
}

typedef struct {
    Home **home_of;
    int *expiry; /* by id: that of the write after which computing the node would be wrong */
    LIST(Node **) * late; /* by a writer's id: the uses that come too late for what they read */
    Node **writes;        /* by input: the latest */
} Changes;

static bool try_in_place(Ir *ir, Changes *c, Node *input, Node *contents) {
    Trail t = {ir, c->home_of};
    if (!add_home(&t, input, input->location, false) || !settle(&t, contents, input->location, 0) ||
        !pays(&t, input) || !session_applies(ir->session, PASS_IN_PLACE, contents->call)) {
        retreat(&t, 0);
        return false;
    }
    int expiry = INT_MAX;
    for (size_t i = t.homes.count; i-- > 0;) {
        const Home *home = t.homes.at[i];
        c->expiry[home->node->id] = expiry;
        expiry = home->writes ? writer_of(home)->id : expiry;
    }
    return ir->inputs.at[input->with.position]->is_written = true;
}

static bool is_always_stored(const Ir *ir, const Node *node) {
    OpClass class = ir_class(node);
    return class == CLASS_STEP || class == CLASS_MATRIX || class == CLASS_MEMORY ||
           node->op == OP_SCATTER || needs_rows(ir, node) ||
           (node->op == OP_COPY && node->with.purpose == COPY_PRIVATE);
}

/* Gives the expiry of what the use will read. */
static int note_use(Ir *ir, Changes *c, Node **use, int position) {
    int expiry = c->expiry[(*use)->id];
    if (expiry > position)
        return expiry;
    PUSH(ir->arena, c->late[expiry], use);
    return INT_MAX;
}

/* Such a view is copied rather than its operand, wherever it stands. */
static bool narrows(const Ir *ir, const Node *node) {
    return ir_class(node) == CLASS_VIEW &&
           expr_hint(ir_numel(ir, node)) <= expr_hint(ir_numel(ir, node->operands[0]));
}

static void find_late_uses(Ir *ir, Changes *c) {
    EACH (node, ir->nodes) {
        const Home *home = c->home_of[node->id];
        /* Of a node with a home, only the new values and their indices are still read. */
        int first = !home ? 0 : home->writes && node->op != OP_MUTATED ? 1 : node->count;
        for (int i = first; i < node->count; i++) {
            int expiry = note_use(ir, c, &node->operands[i], narrows(ir, node) ? -1 : node->id);
            if (!home && !is_always_stored(ir, node) && expiry < c->expiry[node->id])
                c->expiry[node->id] = expiry;
        }
    }
    EACH (mutation, ir->mutations)
        note_use(ir, c, &mutation->node, (int)ir->nodes.count);
}

/* The node, or the same view made ahead of its turn. */
static Node *available(Ir *ir, Node *node) {
    node = node->replacement ? node->replacement : node;
    return ir_contains(ir, node) ? node : ir_review(ir, node, available(ir, node->operands[0]));
}

static void copy_for_late_uses(Ir *ir, const Changes *c, const Node *writer) {
    Table copies = {0};
    EACH (use, c->late[writer->id]) {
        Node **copy = (Node **)table_slot(ir->arena, &copies, use, sizeof *use);
        if (!*copy) {
            Node *x = available(ir, *use);
            *copy = ir_copy(ir, x, dims_dense(&x->sizes, ir_order(x)), COPY_PRIVATE);
        }
        *use = *copy;
    }
}

static Node *write_of(Ir *ir, const Home *home) {
    const Node *node = home->node;
    int input = home->at.base->with.position;
    if (node->op == OP_MUTATED)
        return node->operands[0];
    if (node->op == OP_SCATTER)
        return ir_write_scattered(ir, node, input, home->at);
    return ir_write(ir, node->operands[1], input, location_select(ir, home->at, node->with.map));
}

static Node *move_home(Ir *ir, Node *node, void *context) {
    Changes *c = context;
    const Home *home = c->home_of[node->id];
    copy_for_late_uses(ir, c, node);
    if (!home || node->op == OP_INPUT)
        return node;
    Attributes with = {.position = home->at.base->with.position, .size = home->at.offset};
    Node **write = &c->writes[with.position];
    *write = home->writes ? write_of(ir, home) : *write;
    return ir_add(ir, (Node){OP_REREAD, node->dtype, node->sizes, 1, write, with,
                             .strides = home->at.strides});
}

/* An opaque step gets what its private copy was made of. */
static void hand_over_inputs(const Ir *ir, const Changes *c) {
    EACH (node, ir->nodes) {
        Node *step = node->op == OP_MUTATED && c->home_of[node->id] ? node->operands[0] : NULL;
        for (int i = 0; step && i < step->count; i++)
            if (step->operands[i] == node->operands[1])
                step->operands[i] = step->operands[i]->operands[0];
    }
}

void write_in_place(Ir *ir) {
    size_t count = ir->nodes.count;
    Changes c = {NEW_ARRAY(ir->arena, Home *, count), NEW_ARRAY(ir->arena, int, count),
                 arena_alloc(ir->arena, count, sizeof *c.late),
                 NEW_ARRAY(ir->arena, Node *, ir->inputs.count)};
    Node **inputs = NEW_ARRAY(ir->arena, Node *, ir->inputs.count);
    EACH (node, ir->nodes) {
        c.expiry[node->id] = INT_MAX;
        if (node->op == OP_INPUT)
            inputs[node->with.position] = node;
    }
    Exports all = ir->mutations;
    ir->mutations = (Exports){0};
    EACH (mutation, all)
        if (!inputs[mutation->base] ||
            !try_in_place(ir, &c, inputs[mutation->base], mutation->node))
            PUSH(ir->arena, ir->mutations, mutation);
    if (ir->mutations.count == all.count)
        return;
    find_late_uses(ir, &c);
    hand_over_inputs(ir, &c);
    ir_rewrite(ir, move_home, &c);
}
