/* Finds the attention that our own kernels do better: where the library would be given a mask that
 * it reads whole, and where a model spells it out and would store the scores. */
#include <math.h>

#include "common/plan/plan.h"
#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/lower/rule.h"
#include "daemon/compiler/passes/passes.h"

enum {
    SHORTEST = 128, /* of the queries and the keys; a step is about that large */
    MOST_SHORT_SCORES = 1 << 23,
    /* On an H200 our causal kernels are ahead of cuDNN's for this head, from about this many keys.
     */
    QUICKEST_HEAD = 128,
    LONG_KEYS = 2048,
};

static bool is_worthwhile(Ir *ir, const Flash *flash) {
    return flash->query->dtype != F32 && flash_suits(ir, flash) &&
           expr_hint(flash->query->sizes.at[2]) >= SHORTEST &&
           expr_hint(flash->key->sizes.at[2]) >= SHORTEST;
}

static Node *find_seed(const Ir *ir) {
    EACH (node, ir->nodes)
        if (node->op == OP_INPUT &&
            ir->session->graph->inputs[node->with.position]->role == GCD__INPUT__ROLE__SEED)
            return node;
    return NULL;
}

/* The library's dropout cuts a CUDA graph, which matters where the kernels are short. */
static bool beats_library(Ir *ir, const Flash *flash, const Node *step) {
    const Gcd__Library *library = step->with.library;
    Dims scores = flash_score_sizes(flash);
    bool is_short = expr_hint(dims_product(ir->algebra, &scores)) <= MOST_SHORT_SCORES;
    if (ir->session->target->capability != 90 ||
        (library->integers[0] && scores.at[2] != scores.at[3]))
        return false;
    if (plan_library_draws(library))
        return (step->count > 3 || is_short) && library->reals[0] < 1 && find_seed(ir);
    return step->count > 3 ||
           (library->integers[0] && expr_is(flash->key->sizes.at[3], QUICKEST_HEAD) &&
            expr_hint(scores.at[3]) > LONG_KEYS);
}

/* `derived` states the derivative of the step's result, by its query, key and value. */
static Node *replace_library(Ir *ir, Node *derived, const Node *step) {
    const Gcd__Library *library = step->with.library;
    Flash flash = {derived->operands[1], derived->operands[2], derived->operands[3]};
    if (!is_worthwhile(ir, &flash) || !beats_library(ir, &flash, step) ||
        !session_applies(ir->session, PASS_FLASH, step->call))
        return derived;
    flash_distinct_heads(ir, &flash.key, &flash.value);
    flash.scale =
        library->n_reals > 1 ? library->reals[1] : 1 / sqrt((double)flash.query->sizes.at[3]->min);
    flash_mask_plainly(ir, &flash,
                       step->count > 3 ? attention_unpinned(ir, step->operands[3]) : NULL,
                       library->integers[0]);
    if (plan_library_draws(library))
        flash_add_dropout(ir, &flash, find_seed(ir), library->reals[0]);
    return flash_attend(ir, flash, ir_order(derived)).output;
}

static bool is_product(const Node *node) {
    return node->op == OP_MATMUL && node->count == 2;
}

/* One of a product's operands, with its batch as that of the scores. */
static Node *as_heads(Ir *ir, Node *x, const Dims *batch) {
    Dims sizes = dims_join(batch, &DIMS(x->sizes.at[1], x->sizes.at[2]));
    return ir_reshape(ir, x->op == OP_RESHAPE ? x->operands[0] : x, sizes);
}

static Node *transposed(Ir *ir, Node *x) {
    Node *view = ir_transpose(ir, x, 2, 3);
    return view->op != OP_VIEW || x->op != OP_VIEW
               ? view
               : ir_view(ir, x->operands[0], view->sizes, map_compose(view->with.map, x->with.map));
}

static bool keeps_weights(const Node *x) {
    if (x->op == OP_CAST)
        return dtype_is_float(x->operands[0]->dtype) && !dtype_is_float8(x->dtype);
    return x->op == OP_RESHAPE || (x->op == OP_VIEW && flash_is_elementwise(x));
}

/* The softmax that gives the weights, if nothing else reads them. */
static Node *find_softmax(Node *weights, const int *readers) {
    Node *x = weights;
    while (readers[x->id] == 1 && keeps_weights(x))
        x = x->operands[0];
    int rank = x->sizes.rank;
    bool is_it = readers[x->id] == 1 && rank >= 2 && formula_is_softmax(x, rank - 1) &&
                 x->sizes.at[rank - 1] == weights->sizes.at[2];
    return is_it ? x : NULL;
}

static Node *replace_spelled_out(Ir *ir, Node *second, const Node *softmax) {
    Node *scores = softmax->operands[1], *first = flash_find_product(scores, is_product);
    if (!first || !dims_equal(&first->sizes, &second->operands[0]->sizes))
        return second;
    const Dims *sizes = &scores->sizes;
    bool has_heads =
        sizes->rank == 4 && sizes->at[2] == first->sizes.at[1] && expr_is_constant(sizes->at[1]);
    Dims batch = has_heads ? dims_range(sizes, 0, 2) : DIMS(first->sizes.at[0], ir_int(ir, 1));
    Flash flash = {as_heads(ir, first->operands[0], &batch),
                   transposed(ir, as_heads(ir, first->operands[1], &batch)),
                   as_heads(ir, second->operands[1], &batch),
                   .flags = formula_is_safe_softmax(softmax) ? 0 : FLASH_UNSAFE};
    if (!is_worthwhile(ir, &flash) || !flash_adopt_formula(ir, &flash, scores, first) ||
        !session_applies(ir->session, PASS_FLASH, second->call))
        return second;
    flash_distinct_heads(ir, &flash.key, &flash.value);
    flash_split_off_mask(ir, &flash);
    Node *output = flash_attend(ir, flash, ir_order(flash.query)).output;
    return ir_reshape(ir, output, second->sizes);
}

static Node *replace(Ir *ir, Node *node, void *softmaxes) {
    const Node *step = attention_step_of(node);
    Node *softmax = ((Node **)softmaxes)[node->id];
    return step      ? replace_library(ir, node, step)
           : softmax ? replace_spelled_out(ir, node, softmax)
                     : node;
}

void flash_attention(Ir *ir) {
    if (attention_is_dictated(ir))
        return;
    const int *readers = ir_count_readers(ir);
    Node **softmaxes = NEW_ARRAY(ir->arena, Node *, ir->nodes.count);
    EACH (node, ir->nodes)
        softmaxes[node->id] = is_product(node) ? find_softmax(node->operands[0], readers) : NULL;
    ir_rewrite(ir, replace, softmaxes);
}
