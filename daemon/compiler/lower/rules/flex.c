/* flex_attention. Ordinary calls between these two do what `score_mod` does, to all the scores:
 *
 *     %products = gcd.scores(%query, %key)
 *     %scores = ...
 *     %out, %log_sum, %top = gcd.attend(%scores, %value, %mask, [block sizes], [lists])
 *
 * docs/formats.md has the arguments. */
#include <math.h>

#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/lower/rule.h"

/* Operands: the products, the query and the key. */
static Node *products_gradient(Pullback *d, int operand) {
    return operand ? NULL : d->g;
}

static bool is_products(const Node *node) {
    return node->with.derivative == products_gradient;
}

static Node *arg_heads(const CallSite *s, int position) {
    Node *x = arg_tensor(s, position);
    if (x->sizes.rank != 4 || !dtype_is_float(x->dtype))
        INVALID(s, "argument %d must be floats [batch, heads, length, size]", position);
    return x;
}

static Node *for_each_batch(const CallSite *s, Node *x, const Node *query) {
    Dims sizes = x->sizes;
    sizes.at[0] = query->sizes.at[0];
    return ir_expand(s->ir, x, sizes);
}

static Node *scores(CallSite *s) {
    Node *query = arg_heads(s, 0), *key = for_each_batch(s, arg_heads(s, 1), query);
    Node *columns = ir_transpose(s->ir, formula_share_heads(s, widen(s, key), query), 2, 3);
    Node *operands[] = {formula_product(s, widen(s, query), columns, NULL), query, key};
    return ir_derived(s->ir, (Attributes){.derivative = products_gradient}, 3, operands);
}

/* The first `counts` of each row of `columns`, with `spare` for the others. */
static Node *read_list(CallSite *s, Node *counts, Node *columns, const Dims *rows, Node *spare) {
    Ir *ir = s->ir;
    if (columns->sizes.rank != 4 || dtype_is_float(columns->dtype) || dtype_is_float(counts->dtype))
        INVALID(s, "a list of blocks needs integer counts, and indices of four dimensions");
    if (!dims_equal(rows, &counts->sizes) ||
        !dims_equal(rows, (Dims[]){dims_range(&columns->sizes, 0, 3)}))
        UNSUPPORTED(s, "its lists of blocks differ in their sizes");
    Node *is_listed =
        op2(s, OP_LT, ir_iota(ir, columns->sizes, 3), cast(s, ir_unsqueeze(ir, counts, 3), I64));
    return where(s, is_listed, op2(s, OP_MIN, cast(s, columns, I64), spare), spare);
}

/* The lists stand side by side, so that one kernel marks them both. A spare column takes the marks
 * of what is not listed. */
static Node *mark_lists(CallSite *s, const Nodes *lists, const Expr *columns) {
    Ir *ir = s->ir;
    const Dims *rows = &lists->at[0]->sizes;
    Node *spare = ir_size(ir, columns),
         *listed = read_list(s, lists->at[0], lists->at[1], rows, spare);
    const Expr *partial_count = listed->sizes.at[3];
    if (lists->count > 2) {
        Node *full = read_list(s, lists->at[2], lists->at[3], rows, spare);
        Map map = map_identity(ir, 4);
        Dims both = dims_join(rows, &DIMS(expr_add(partial_count, full->sizes.at[3])));
        listed = ir_pad(ir, listed, both, map.start, (Number){0});
        map.start.at[3] = partial_count;
        listed = ir_update(ir, listed, full, map);
    }
    Node *indices[4];
    for (int d = 0; d < 4; d++)
        indices[d] = ir_iota(ir, listed->sizes, d);
    Node *none =
        ir_constant(ir, I32, dims_join(rows, &DIMS(expr_plus(columns, 1))), (Number){KIND_HIDDEN});
    Node *partial = ir_constant(ir, I32, (Dims){0}, (Number){KIND_PARTIAL});
    Node *marks = where(s, op2(s, OP_LT, indices[3], ir_size(ir, partial_count)), partial,
                        like(s, partial, KIND_SEEN));
    indices[3] = ir_check(ir, listed, none->sizes.at[3]);
    return ir_slice(ir, ir_scatter(ir, OP_MAX, none, marks, indices), 3, ir_int(ir, 0), columns,
                    ir_int(ir, 1));
}

static Blocks arg_blocks(CallSite *s, const Dims *scores) {
    Ir *ir = s->ir;
    Dims sides = arg_sizes(s, 3);
    Nodes lists = arg_tensors(s, 4, false);
    if (sides.rank != 2 || (lists.count != 2 && lists.count != 4) || lists.at[0]->sizes.rank != 3)
        INVALID(s, "it needs a block's two sizes, and one or two lists of blocks");
    if (!expr_is_constant(sides.at[0]) || !expr_is_constant(sides.at[1]) || sides.at[0]->min < 1 ||
        sides.at[1]->min < 1)
        UNSUPPORTED(s, "a block's sizes must be positive constants");
    Node *kinds = mark_lists(s, &lists, expr_ceil_div(scores->at[3], sides.at[1]));
    Dims sizes = kinds->sizes;
    /* Symbols may not show that there is a list for each block of queries. */
    const Expr *rows = expr_ceil_div(scores->at[2], sides.at[0]);
    if (rows != sizes.at[2]) {
        Node *indices[4];
        sizes.at[2] = rows;
        for (int d = 0; d < 4; d++)
            indices[d] = ir_iota(ir, sizes, d);
        indices[2] = ir_check(ir, indices[2], kinds->sizes.at[2]);
        kinds = ir_gather(ir, kinds, sizes, indices);
    }
    return (Blocks){kinds, sides.at[0]->min, sides.at[1]->min};
}

static Attended spell_out(CallSite *s, Node *scores, Node *value) {
    Ir *ir = s->ir;
    Node *weights = formula_softmax(s, scores, 3, true, value->dtype);
    Node *top = ir_detach(ir, ir_reduce(ir, OP_MAX, scores, 1u << 3));
    Node *is_blind = opk(s, OP_EQ, top, -INFINITY), *zero = like(s, top, 0);
    Node *terms = op1(s, OP_EXP, op2(s, OP_SUB, scores, where(s, is_blind, zero, top)));
    Node *sum = where(s, is_blind, like(s, top, 1), ir_reduce(ir, OP_ADD, terms, 1u << 3));
    return (Attended){formula_product(s, weights, formula_share_heads(s, value, scores), NULL),
                      ir_squeeze(ir, op2(s, OP_ADD, top, op1(s, OP_LOG, sum)), 1u << 3),
                      ir_squeeze(ir, top, 1u << 3)};
}

static Node *attend(CallSite *s) {
    Ir *ir = s->ir;
    Node *scores = arg_heads(s, 0), *value = for_each_batch(s, arg_heads(s, 1), scores);
    Node *mask = arg_optional(s, 2), *products = flash_find_product(scores, is_products);
    if (mask && mask->dtype != BOOL)
        INVALID(s, "the mask must be of bool");
    mask = mask ? ir_expand(ir, mask, scores->sizes) : NULL;
    Blocks blocks = mask ? arg_blocks(s, &scores->sizes) : (Blocks){0};
    Flash flash = {products ? products->operands[1] : NULL, products ? products->operands[2] : NULL,
                   value, .may_learn = !ir->session->graph->deterministic};
    Attended result;
    if (products && dims_equal(&products->sizes, &scores->sizes) && flash_suits(ir, &flash) &&
        flash_adopt_formula(ir, &flash, scores, products) &&
        session_applies(ir->session, PASS_FLASH, ir->call)) {
        if (mask)
            flash_mask_by_blocks(ir, &flash, blocks, mask);
        else
            flash_see_all(ir, &flash);
        result = flash_attend(ir, flash, ir_order(flash.query));
    } else {
        scores = cast(s, scores, dtype_widened(value->dtype));
        if (mask)
            scores = where(s, flash_seen_by_blocks(ir, scores->sizes, blocks, mask), scores,
                           like(s, scores, -INFINITY));
        result = spell_out(s, scores, value);
    }
    site_yield(s, result.log_sum);
    site_yield(s, result.top);
    return result.output;
}

const Rule flex_rules[] = {
    {"scores", 2, scores},
    {"attend", 5, attend},
    {0},
};
