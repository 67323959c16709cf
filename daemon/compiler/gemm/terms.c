/* A product with a short sum, such as a LoRA adapter's, takes as long as writing its result does.
 * If that result is only added to another product's, it becomes a few more steps of that one. */
#include <math.h>

#include "daemon/compiler/gemm/gemm.h"
#include "daemon/compiler/ir/formula.h"
#include "daemon/compiler/ir/known.h"

enum {
    LONGEST_SHORT_SUM = 128,
    LEAST_GROWTH = 8, /* from an operand to the result, for a factor to move */
    MOST_ADDENDS = 32,
};

typedef struct {
    Table read_once; /* the nodes that are */
    bool *is_inner;  /* by id: it is part of a later node's sum */
} Uses;

static Uses find_uses(const Ir *ir) {
    Uses uses = {.is_inner = NEW_ARRAY(ir->arena, bool, ir->nodes.count)};
    const int *readers = ir_count_readers(ir);
    EACH (node, ir->nodes)
        if (readers[node->id] == 1)
            *table_slot(ir->arena, &uses.read_once, &node, sizeof(Node *)) = node;
    return uses;
}

static bool is_read_once(const Ir *ir, Uses *uses, const Node *node) {
    return *table_slot(ir->arena, &uses->read_once, &node, sizeof(Node *));
}

static bool is_plain_float(DType dtype) {
    return dtype == BF16 || dtype == F16 || dtype == F32;
}

/* Whether it has its operand's values, but for rounding. */
static bool passes_on(const Node *node) {
    return node->op == OP_RESHAPE ||
           (node->op == OP_CAST && is_plain_float(node->operands[0]->dtype) &&
            is_plain_float(node->dtype));
}

static bool has_short_sum(const Node *matmul) {
    return matmul->operands[0]->sizes.at[2]->max <= LONGEST_SHORT_SUM;
}

/* Factors */

/* The product that it widens or reshapes, if nothing else reads that. Other floats than bf16 have
 * too small a range, or too little to gain. */
static Node *find_product(const Ir *ir, Uses *uses, Node *x) {
    while (is_read_once(ir, uses, x) && passes_on(x) && ir_is_transparent(x))
        x = x->operands[0];
    bool suits =
        is_read_once(ir, uses, x) && x->op == OP_MATMUL && x->count == 2 && x->dtype == BF16;
    return suits && has_short_sum(x) &&
                   x->sizes.at[2]->min >= LEAST_GROWTH * x->operands[0]->sizes.at[2]->max
               ? x
               : NULL;
}

/* The node rounds the scaled result to bf16. */
static Node *scale(Ir *ir, Node *node, void *uses) {
    Node *scaled = node->op == OP_CAST && node->dtype == BF16 ? node->operands[0] : NULL;
    if (!scaled || scaled->op != OP_MUL || !is_read_once(ir, uses, scaled))
        return node;
    for (int i = 0; i < 2; i++) {
        Node *product = find_product(ir, uses, scaled->operands[i]);
        Dims index = known_any_index(scaled);
        Known factor = product ? known_at(ir, scaled->operands[!i], &index) : (Known){0};
        if (!product || !known_is_constant(factor) || !(fabs(logb(factor.yes)) < 16) ||
            !session_applies(ir->session, PASS_SCALE_PRODUCTS, node->call))
            continue;
        Node *a = ir_with_number(ir, OP_MUL, ir_widen(ir, product->operands[0]), factor.yes, false);
        return ir_reshape(ir, ir_matmul(ir, ir_cast(ir, a, BF16), product->operands[1], NULL),
                          node->sizes);
    }
    return node;
}

void scale_products(Ir *ir) {
    Uses uses = find_uses(ir);
    ir_rewrite(ir, scale, &uses);
}

/* Sums */

typedef struct {
    Ir *ir;
    Uses *uses;
    Nodes products, others, inner;
} Sum;

static bool joins(const Sum *s, const Node *x) {
    if (!gemm_suits(s->ir, x) || gemm_count_terms(x) > 1 || s->products.count == GEMM_MOST_TERMS)
        return false;
    EACH (other, s->products)
        if (!dims_equal(&x->sizes, &other->sizes) || x->dtype != other->dtype ||
            x->region != other->region || (gemm_bias_of(x) && gemm_bias_of(other)) ||
            gemm_is_transposed(x, 0) != gemm_is_transposed(other, 0) ||
            gemm_is_transposed(x, 1) != gemm_is_transposed(other, 1))
            return false;
    return true;
}

static void add_operands(Sum *s, Node *node) {
    Arena *arena = s->ir->arena;
    for (int i = 0; i < node->count; i++) {
        Node *x = node->operands[i];
        bool is_own = is_read_once(s->ir, s->uses, x) && s->inner.count < 4 * MOST_ADDENDS;
        if (is_own && (x->op == OP_ADD || passes_on(x))) {
            PUSH(arena, s->inner, x);
            add_operands(s, x);
        } else if (is_own && joins(s, x)) {
            PUSH(arena, s->products, x);
        } else {
            PUSH(arena, s->others, x);
        }
    }
}

static Sum find_sum(Ir *ir, Uses *uses, Node *node) {
    Sum s = {ir, uses};
    if (node->op == OP_ADD && node->dtype == F32)
        add_operands(&s, node);
    return s;
}

/* It is in no IR yet. */
static Node all_terms(const Sum *s) {
    Nodes operands = {0};
    EACH (product, s->products)
        for (int i = 0; i < 2; i++)
            PUSH(s->ir->arena, operands, product->operands[i]);
    EACH (product, s->products)
        if (gemm_bias_of(product))
            PUSH(s->ir->arena, operands, gemm_bias_of(product));
    Node joint = *s->products.at[0];
    joint.count = (int)operands.count;
    joint.operands = operands.at;
    return joint;
}

/* Rounding the terms' sum must be no worse than what the graph does. */
static bool is_worth_joining(const Sum *s, const Node *reader) {
    bool has_short = false, is_rounded = reader->op == OP_CAST;
    EACH (product, s->products)
        has_short |= has_short_sum(product), is_rounded &= reader->dtype == product->dtype;
    if (!has_short || !is_rounded || s->products.count < 2)
        return false;
    Node joint = all_terms(s);
    return gemm_beats_library(s->ir->session->target, &joint, ONLY_STORING);
}

static Node *join(Ir *ir, Node *node, void *context) {
    Uses *uses = context;
    if (node->op != OP_CAST || uses->is_inner[node->id] ||
        !is_read_once(ir, uses, node->operands[0]))
        return node;
    Sum s = find_sum(ir, uses, node->operands[0]);
    if (!is_worth_joining(&s, node) || !session_applies(ir->session, PASS_SUM_PRODUCTS, node->call))
        return node;
    Node *total = ir_reshape(ir, ir_add(ir, all_terms(&s)), node->sizes);
    EACH (other, s.others)
        total = ir_pointwise(ir, OP_ADD, ir_widen(ir, total),
                             ir_widen(ir, ir_reshape(ir, other, node->sizes)), NULL);
    return ir_cast(ir, total, node->dtype);
}

void sum_products(Ir *ir) {
    Uses uses = find_uses(ir);
    for (size_t i = ir->nodes.count; i--;) {
        Node *node = ir->nodes.at[i];
        if (node->op != OP_CAST || uses.is_inner[i] || !is_read_once(ir, &uses, node->operands[0]))
            continue;
        Sum s = find_sum(ir, &uses, node->operands[0]);
        if (is_worth_joining(&s, node))
            EACH (inner, s.inner)
                uses.is_inner[inner->id] = true;
    }
    ir_rewrite(ir, join, &uses);
}
