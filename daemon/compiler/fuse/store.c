/* Chooses the nodes to store. Memory traffic is what kernels wait for, so a node is computed again
 * by each of its readers unless that would cost more traffic, or much arithmetic. Storing costs
 * nothing if all the readers then fuse with it. */
#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/fuse/fuse.h"
#include "daemon/compiler/fuse/weight.h"

/* Limits on one inlined expression. They bound a kernel's size and this compiler's recursion. */
enum { MAX_OPS = 160, MAX_DEPTH = 256, MAX_READS = 24, MAX_CHEAP_OPS = 30 };
/* A table that is put together from pieces takes a load for each, wherever it is inlined. */
enum { BROADCAST = 8, LEAST_TABLE = 1 << 16 };

typedef struct {
    int readers;    /* counted through views */
    bool repeated;  /* some reader takes each element many times */
    bool gathered;  /* and in an order that no cache can follow */
    bool broadcast; /* or at least BROADCAST times, by views alone */
    int64_t scores; /* in one head of the largest formula that it is part of; else 0 */
    int ops, depth; /* views count towards the second alone */
    int weight;
    int copies; /* of it that a written-out reduction makes; else 0 */
    bool slow, divides;
} Cost;

static int64_t likely_numel(const Ir *ir, const Node *node) {
    return expr_hint(ir_numel(ir, node));
}

static bool is_earlier_operand(const Node *node, int position) {
    for (int i = 0; i < position; i++)
        if (node->operands[i] == node->operands[position])
            return true;
    return false;
}

/* A part of a formula that has an element for each score would undo the FLASH if it were stored. */
static bool is_as_large_as_scores(const Ir *ir, const Node *node, const Cost *cost) {
    return cost->scores && likely_numel(ir, node) >= cost->scores;
}

/* For the node's operands. */
static int64_t count_scores(const Fusion *f, const Node *node, const Cost *cost) {
    if (node->op == OP_FLASH)
        return expr_hint(expr_mul(node->operands[FLASH_QUERY]->sizes.at[2],
                                  node->operands[FLASH_KEY]->sizes.at[2]));
    OpClass class = ir_class(node);
    bool is_inlined = class == CLASS_POINTWISE || class == CLASS_VIEW || class == CLASS_INDEXING;
    return is_inlined && is_as_large_as_scores(f->ir, node, cost) ? cost->scores : 0;
}

static void count_readers(Fusion *f, Cost *costs) {
    const Ir *ir = f->ir;
    EACH (output, ir->outputs) {
        if (!output->node)
            continue;
        NodeFacts *facts = &f->of[output->node->location.base->id];
        facts->escapes = facts->returned = true;
    }
    for (size_t n = ir->nodes.count; n-- > 0;) {
        const Node *node = ir->nodes.at[n];
        bool through = ir_is_transparent(node) && !f->of[n].escapes;
        for (int i = 0; i < node->count; i++) {
            const Node *operand = node->operands[i];
            if (ir_needs_in_memory(node, i)) {
                f->of[operand->location.base->id].escapes = true;
            } else if (!is_earlier_operand(node, i)) {
                bool spreads = node->op == OP_VIEW || (node->op == OP_GATHER && i == 0);
                Cost *cost = &costs[operand->id];
                cost->readers += through && costs[n].readers < MAX_OPS ? costs[n].readers : 1;
                cost->repeated |=
                    ir_class(node) == CLASS_MATRIX || /* its code has many copies of theirs */
                    (through && costs[n].repeated) ||
                    (spreads && likely_numel(ir, node) / 2 >= likely_numel(ir, operand));
                cost->gathered |= (through && costs[n].gathered) ||
                                  (node->op == OP_GATHER && i == 0 && cost->repeated);
                cost->broadcast |=
                    through && (costs[n].broadcast ||
                                likely_numel(ir, node) / BROADCAST >= likely_numel(ir, operand));
                int64_t scores = count_scores(f, node, &costs[n]);
                cost->scores = scores > cost->scores ? scores : cost->scores;
                if (node->op == OP_REDUCE && !needs_rows(ir, node))
                    cost->copies = (int)reduction_length(ir, node)->min;
            }
        }
    }
}

static void add_read(Fusion *f, Nodes *reads, Node *source) {
    EACH (read, *reads)
        if (read == source)
            return;
    PUSH(f->ir->arena, *reads, source);
}

static void add_up(Fusion *f, Cost *costs, const Node *node) {
    Cost *cost = &costs[node->id];
    Nodes *reads = &f->of[node->id].reads;
    cost->slow = op_info(node->op)->slow;
    cost->weight = op_weight(node->op, node->dtype);
    cost->divides = node->op == OP_DIV || node->op == OP_SQRT || node->op == OP_RSQRT;
    for (int i = 0; i < node->count; i++) {
        Node *operand = node->operands[i];
        if (ir_needs_in_memory(node, i)) {
            PUSH(f->ir->arena, *reads, operand->location.base);
        } else if (ir_class(operand) == CLASS_SOURCE || is_earlier_operand(node, i)) {
            continue;
        } else if (f->of[operand->id].stored) {
            add_read(f, reads, operand);
        } else {
            cost->ops += costs[operand->id].ops;
            cost->weight += costs[operand->id].weight;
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
    if (node->op == OP_REDUCE && !needs_rows(f->ir, node)) {
        cost->ops *= (int)reduction_length(f->ir, node)->min;
        cost->weight *= (int)reduction_length(f->ir, node)->min;
        cost->slow = true;
    }
}

static int count_all_large_reads(const Fusion *f, const Node *node) {
    int count = 0;
    EACH (read, f->of[node->id].reads)
        count += likely_numel(f->ir, read) > likely_numel(f->ir, node) / 4;
    return count;
}

/* What a gate reads is not counted: it takes a byte, or follows from what is read anyway. */
static int count_large_reads(const Fusion *f, const Node *node) {
    if (f->of[node->id].stored)
        return 1;
    if (node->op == OP_CAST || (node->op == OP_WHERE && node->operands[2]->op == OP_CONSTANT))
        return count_large_reads(f, node->operands[node->op == OP_WHERE]);
    return count_all_large_reads(f, node);
}

static bool is_worth_storing(const Fusion *f, const Node *node, const Cost *cost) {
    const Nodes *reads = &f->of[node->id].reads;
    if (cost->ops > MAX_OPS || cost->depth > MAX_DEPTH || reads->count > MAX_READS ||
        cost->weight * (cost->copies ? cost->copies : 1) > MAX_WEIGHT)
        return true;
    if (ir_is_transparent(node) || is_as_large_as_scores(f->ir, node, cost))
        return false;
    if (node->op == OP_UPDATE && cost->broadcast && reads->count > 1 &&
        likely_numel(f->ir, node) >= LEAST_TABLE)
        return true;
    bool has_producer = false; /* a kernel that it may join, and so cost no launch */
    EACH (read, *reads)
        has_producer |= read->op != OP_INPUT;
    bool costly = cost->slow || cost->ops > MAX_CHEAP_OPS;
    bool costly_to_repeat = costly || (cost->divides && has_producer);
    return (cost->repeated && costly_to_repeat) ||
           (cost->gathered && count_all_large_reads(f, node) > 1) ||
           (cost->readers > 1 && (costly || count_large_reads(f, node) > 1));
}

Fusion *choose_stored(Ir *ir) {
    Fusion *f = NEW(ir->arena, Fusion);
    *f = (Fusion){ir, NEW_ARRAY(ir->arena, NodeFacts, ir->nodes.count)};
    Cost *costs = NEW_ARRAY(ir->arena, Cost, ir->nodes.count);
    count_readers(f, costs);
    EACH (node, ir->nodes) {
        NodeFacts *facts = &f->of[node->id];
        OpClass class = ir_class(node);
        add_up(f, costs, node);
        if (facts->escapes || class == CLASS_MEMORY || class == CLASS_STORE ||
            class == CLASS_STEP || class == CLASS_MATRIX || needs_rows(ir, node))
            facts->stored = true;
        else if (class != CLASS_SOURCE && !node->is_virtual)
            facts->stored =
                is_worth_storing(f, node, &costs[node->id]) ||
                (class != CLASS_VIEW && !session_applies(ir->session, PASS_INLINE, node->call));
    }
    return f;
}
