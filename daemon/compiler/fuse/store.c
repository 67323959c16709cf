/* Chooses the nodes to store. Memory traffic is what kernels wait for, so a node is computed again
 * by each of its readers unless that would cost more traffic, or much arithmetic. Storing costs
 * nothing if all the readers then fuse with it. */
#include "daemon/compiler/fuse/fuse.h"

/* Limits on one inlined expression. They bound a kernel's size and this compiler's recursion. */
enum { MAX_OPS = 160, MAX_DEPTH = 256, MAX_READS = 24, MAX_CHEAP_OPS = 30 };

typedef struct {
    int readers;    /* counted through views */
    bool repeated;  /* some reader takes each element many times */
    int ops, depth; /* views count towards the second alone */
    bool slow, divides;
} Cost;

const Expr *reduction_length(const Program *p, const Node *node) {
    Dims along = dims_select(&node->operands[0]->sizes, node->with.axes);
    return dims_product(p->algebra, &along);
}

bool needs_rows(const Program *p, const Node *node) {
    if (node->op != OP_REDUCE)
        return node->op == OP_SCAN;
    const Expr *length = reduction_length(p, node);
    return !expr_is_constant(length) || length->min > MAX_UNROLLED;
}

bool runs_along_rows(const Node *x, Axes axes) {
    Order order = ir_order(x);
    int i = x->sizes.rank - 1;
    while (i > 0 && expr_is(x->sizes.at[order.at[i]], 1))
        i--;
    return axes_have(axes, order.at[i]);
}

bool reduces_rows(const Node *node) {
    return runs_along_rows(node->operands[0], node->with.axes);
}

static int64_t likely_numel(const Program *p, const Node *node) {
    return expr_hint(ir_numel(p, node));
}

static bool is_earlier_operand(const Node *node, int position) {
    for (int i = 0; i < position; i++)
        if (node->operands[i] == node->operands[position])
            return true;
    return false;
}

static void count_readers(Fusion *f, Cost *costs) {
    const Program *p = f->p;
    EACH (output, p->outputs) {
        if (!output->node)
            continue;
        NodeFacts *facts = &f->of[output->node->place.base->id];
        facts->escapes = facts->returned = true;
    }
    for (size_t n = p->nodes.count; n-- > 0;) {
        const Node *node = p->nodes.at[n];
        bool through = ir_is_transparent(node) && !f->of[n].escapes;
        for (int i = 0; i < node->count; i++) {
            const Node *operand = node->operands[i];
            if (ir_class(node) == CLASS_STEP) {
                f->of[operand->place.base->id].escapes = true;
            } else if (!is_earlier_operand(node, i)) {
                bool spreads = node->op == OP_VIEW || (node->op == OP_GATHER && i == 0);
                Cost *cost = &costs[operand->id];
                cost->readers += through && costs[n].readers < MAX_OPS ? costs[n].readers : 1;
                cost->repeated |=
                    (through && costs[n].repeated) ||
                    (spreads && likely_numel(p, node) / 2 >= likely_numel(p, operand));
            }
        }
    }
}

static void add_read(Fusion *f, Nodes *reads, Node *source) {
    EACH (read, *reads)
        if (read == source)
            return;
    PUSH(f->p->arena, *reads, source);
}

static void add_up(Fusion *f, Cost *costs, const Node *node) {
    Cost *cost = &costs[node->id];
    Nodes *reads = &f->of[node->id].reads;
    cost->slow = op_info(node->op)->slow;
    cost->divides = node->op == OP_DIV || node->op == OP_SQRT || node->op == OP_RSQRT;
    for (int i = 0; i < node->count; i++) {
        Node *operand = node->operands[i];
        if (ir_class(node) == CLASS_STEP) {
            PUSH(f->p->arena, *reads, operand->place.base);
        } else if (ir_class(operand) == CLASS_SOURCE || is_earlier_operand(node, i)) {
            continue;
        } else if (f->of[operand->id].stored) {
            add_read(f, reads, operand);
        } else {
            cost->ops += costs[operand->id].ops;
            if (costs[operand->id].depth > cost->depth)
                cost->depth = costs[operand->id].depth;
            cost->slow |= costs[operand->id].slow;
            cost->divides |= costs[operand->id].divides;
            EACH (read, f->of[operand->id].reads)
                add_read(f, reads, read);
        }
    }
    cost->ops += ir_class(node) != CLASS_VIEW;
    cost->depth++;
    if (node->op == OP_REDUCE && !needs_rows(f->p, node)) {
        cost->ops *= (int)reduction_length(f->p, node)->min;
        cost->slow = true;
    }
}

/* What a gate reads is not counted: it takes a byte, or follows from what is read anyway. */
static int count_large_reads(const Fusion *f, const Node *node) {
    if (f->of[node->id].stored)
        return 1;
    if (node->op == OP_CAST || (node->op == OP_WHERE && node->operands[2]->op == OP_CONSTANT))
        return count_large_reads(f, node->operands[node->op == OP_WHERE]);
    int count = 0;
    EACH (read, f->of[node->id].reads)
        count += likely_numel(f->p, read) > likely_numel(f->p, node) / 4;
    return count;
}

static bool is_worth_storing(const Fusion *f, const Node *node, const Cost *cost) {
    const Nodes *reads = &f->of[node->id].reads;
    if (cost->ops > MAX_OPS || cost->depth > MAX_DEPTH || reads->count > MAX_READS)
        return true;
    if (ir_is_transparent(node))
        return false;
    bool has_producer = false; /* a kernel that it may join, and so cost no launch */
    EACH (read, *reads)
        has_producer |= read->op != OP_INPUT;
    bool costly = cost->slow || cost->ops > MAX_CHEAP_OPS;
    bool costly_to_repeat = costly || (cost->divides && has_producer);
    return (cost->repeated && costly_to_repeat) ||
           (cost->readers > 1 && (costly || count_large_reads(f, node) > 1));
}

Fusion *choose_stored(Program *p) {
    Fusion *f = NEW(p->arena, Fusion);
    *f = (Fusion){p, NEW_ARRAY(p->arena, NodeFacts, p->nodes.count)};
    Cost *costs = NEW_ARRAY(p->arena, Cost, p->nodes.count);
    count_readers(f, costs);
    EACH (node, p->nodes) {
        NodeFacts *facts = &f->of[node->id];
        OpClass class = ir_class(node);
        add_up(f, costs, node);
        if (facts->escapes || class == CLASS_MEMORY || class == CLASS_STORE ||
            class == CLASS_STEP || needs_rows(p, node))
            facts->stored = true;
        else if (class != CLASS_SOURCE)
            facts->stored = is_worth_storing(f, node, &costs[node->id]) ||
                            (class != CLASS_VIEW && !job_applies(p->job, PASS_INLINE, node->call));
    }
    return f;
}
