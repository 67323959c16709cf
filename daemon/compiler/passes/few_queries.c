/* Attention for a few queries takes as long as reading the keys and values does. As a kernel of our
 * own it reads a head that several queries share just once, and leaves out what the mask hides.
 *
 * ATTEND takes a query [batch, heads, queries, size], a key and a value [batch, shared heads,
 * length, size], and a bias in float32 for each score. `constant` is the scale. It gives [batch,
 * queries, heads, splits, width]. With one split that is the result. With more, each split has its
 * share of the keys, and gives in float32 a weighted sum, then its greatest score and the sum of
 * its weights. */
#include <float.h>
#include <math.h>

#include "common/plan/plan.h"
#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/passes/passes.h"

enum {
    LARGEST_HEAD = 256,
    MAX_SPLITS = 16,
    KEYS_PER_SPLIT = 512, /* at least; fewer save less than joining their results costs */
    STATISTICS = 8,       /* elements after a split's sum, which keep the next one aligned */
};

static bool is_head_size(const Expr *size) {
    return expr_is_constant(size) && size->min > 0 && size->min % 8 == 0 &&
           size->min <= LARGEST_HEAD;
}

static bool suits(Ir *ir, Node *const *operands) {
    const Dims *q = &operands[0]->sizes, *k = &operands[1]->sizes, *v = &operands[2]->sizes;
    return dtype_info(operands[0]->dtype)->bytes == 2 && q->rank == 4 && k->rank == 4 &&
           v->rank == 4 && q->at[0] == k->at[0] && k->at[0] == v->at[0] && k->at[1] == v->at[1] &&
           expr_is_constant(q->at[1]) && expr_is_constant(k->at[1]) && k->at[1]->min > 0 &&
           q->at[1]->min > 0 && q->at[1]->min % k->at[1]->min == 0 && k->at[2]->min > 0 &&
           k->at[2] == v->at[2] && q->at[3] == k->at[3] && is_head_size(k->at[3]) &&
           is_head_size(v->at[3]) && ir_is_few(ir, q->at[2], FEW_ROWS);
}

static Node *op2(Ir *ir, Op op, Node *a, Node *b) {
    return ir_pointwise(ir, op, a, b, NULL);
}

static Node *make_bias(Ir *ir, const Node *step, Dims sizes) {
    const Gcd__Library *library = step->with.library;
    Node *bias = ir_constant(ir, F32, sizes, (Number){0});
    if (step->count > 3)
        bias = ir_expand(ir, ir_cast(ir, attention_unpinned(ir, step->operands[3]), F32), sizes);
    if (!library->integers[0])
        return bias;
    /* Flash attention alone aligns a causal mask with the last key. */
    Node *last_seen = ir_iota(ir, sizes, 2);
    if (library->op == GCD__LIBRARY__OP__ATTENTION_FLASH)
        last_seen = op2(ir, OP_ADD, last_seen, ir_size(ir, expr_sub(sizes.at[3], sizes.at[2])));
    return ir_pointwise(ir, OP_WHERE, op2(ir, OP_LE, ir_iota(ir, sizes, 3), last_seen), bias,
                        ir_like(ir, bias, -INFINITY));
}

static int64_t count_splits(const Ir *ir, const Node *key) {
    int64_t heads = expr_hint(expr_mul(key->sizes.at[0], key->sizes.at[1]));
    int64_t to_fill = ir->session->target->processors / (heads > 0 ? heads : 1);
    int64_t worthwhile = expr_hint(key->sizes.at[2]) / KEYS_PER_SPLIT;
    int64_t splits = to_fill < worthwhile ? to_fill : worthwhile;
    return splits < 1 ? 1 : splits < MAX_SPLITS ? splits : MAX_SPLITS;
}

/* `count` elements of a split's results from `first`, spread over the head's size. */
static Node *part_of(Ir *ir, Node *parts, int64_t split, const Expr *first, bool is_one,
                     Dims sizes) {
    const Expr *one = ir_int(ir, 1);
    Node *part = ir_slice(ir, parts, 3, ir_int(ir, split), one, one);
    return ir_expand(ir, ir_slice(ir, part, 4, first, is_one ? one : sizes.at[4], one), sizes);
}

/* All of it has the result's sizes, so that it is one kernel. A row that is wholly hidden gives 0.
 */
static Node *join_splits(Ir *ir, Node *parts, Dims sizes) {
    int64_t splits = parts->sizes.at[3]->min;
    Node *top = ir_constant(ir, F32, sizes, (Number){.real = -FLT_MAX}), *sum = NULL, *total = NULL;
    for (int64_t s = 0; s < splits; s++)
        top = op2(ir, OP_MAX, top, part_of(ir, parts, s, sizes.at[4], true, sizes));
    for (int64_t s = 0; s < splits; s++) {
        Node *below = op2(ir, OP_SUB, part_of(ir, parts, s, sizes.at[4], true, sizes), top);
        Node *factor = ir_pointwise(ir, OP_QUICK_EXP, below, NULL, NULL);
        Node *values = part_of(ir, parts, s, ir_int(ir, 0), false, sizes);
        Node *weights = part_of(ir, parts, s, expr_plus(sizes.at[4], 1), true, sizes);
        sum = ir_pointwise(ir, s ? OP_FMA : OP_MUL, factor, values, sum);
        total = ir_pointwise(ir, s ? OP_FMA : OP_MUL, factor, weights, total);
    }
    Node *one = ir_like(ir, total, 1);
    return op2(ir, OP_MUL, sum, op2(ir, OP_DIV, one, op2(ir, OP_MAX, total, one)));
}

static Node *attend(Ir *ir, Node *const *operands, Node *bias, double scale) {
    Node *q = operands[0], *k = attention_unpinned(ir, operands[1]),
         *v = attention_unpinned(ir, operands[2]);
    flash_distinct_heads(ir, &k, &v);
    const Expr *const *size = q->sizes.at;
    int64_t splits = count_splits(ir, k);
    Dims whole = DIMS(size[0], size[2], size[1], ir_int(ir, 1), v->sizes.at[3]), parts = whole;
    parts.at[3] = ir_int(ir, splits);
    parts.at[4] = expr_plus(parts.at[4], splits > 1 ? STATISTICS : 0);
    Node *result = ir_add(ir, (Node){OP_ATTEND,
                                     splits > 1 ? F32 : q->dtype,
                                     parts,
                                     4,
                                     (Node *[]){q, k, v, bias},
                                     {.constant = number_of(F32, scale)},
                                     .strides = dims_dense(&parts, order_row_major())});
    if (splits > 1)
        result = ir_cast(ir, join_splits(ir, result, whole), q->dtype);
    return ir_transpose(ir, ir_squeeze(ir, result, 1u << 3), 1, 2);
}

static Node *replace_library(Ir *ir, const Node *step) {
    const Gcd__Library *library = step->with.library;
    if (!plan_is_attention(library->op) || library->backward || plan_library_draws(library) ||
        attention_is_dictated(ir) || !suits(ir, step->operands) ||
        !session_applies(ir->session, PASS_FEW_QUERIES, step->call))
        return NULL;
    const Expr *const *size = step->operands[0]->sizes.at;
    Node *bias =
        make_bias(ir, step, DIMS(size[0], size[1], size[2], step->operands[1]->sizes.at[2]));
    return attend(ir, step->operands, bias,
                  library->n_reals > 1 ? library->reals[1] : 1 / sqrt((double)size[3]->min));
}

static Node *replace_flash(Ir *ir, const Node *flash) {
    Node *const *of = flash->operands, *bias;
    if ((flash->with.position & ~FLASH_LISTED) != FLASH_FORWARD ||
        of[FLASH_KEEP]->op != OP_CONSTANT || !suits(ir, of + FLASH_QUERY) ||
        !(bias = flash_bias_of(ir, flash)) ||
        !session_applies(ir->session, PASS_FEW_QUERIES, flash->call))
        return NULL;
    return attend(ir, of + FLASH_QUERY, bias, flash->with.constant.real);
}

static Node *replace_step(Ir *ir, Node *node, void *has_tokens) {
    const Node *step = node->op == OP_RESULT ? node->operands[0] : NULL;
    if (!step || *table_slot(ir->arena, has_tokens, &step, sizeof(Node *)))
        return node;
    Node *result = step->op == OP_LIBRARY ? replace_library(ir, step)
                   : step->op == OP_FLASH ? replace_flash(ir, step)
                                          : NULL;
    if (!result)
        return node;
    bool lies_right = dims_same_layout(&node->sizes, &node->strides, &result->location.strides);
    return lies_right ? result : ir_copy(ir, result, node->strides, COPY_LAYOUT);
}

/* Only the first result can be had here. The others are for backward. */
void few_queries(Ir *ir) {
    Table has_tokens = {0};
    EACH (node, ir->nodes)
        if (node->op == OP_RESULT && node->with.position)
            *table_slot(ir->arena, &has_tokens, &node->operands[0], sizeof(Node *)) = node;
    ir_rewrite(ir, replace_step, &has_tokens);
}
