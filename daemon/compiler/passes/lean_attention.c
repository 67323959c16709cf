/* Models hand attention more than it needs: a dense mask that is only causal, and a copy of each
 * shared head for every query head. The library's kernel is much quicker if it is told instead.
 * This comes before differentiation, so backward is told too. */
#include <float.h>

#include "common/plan/plan.h"
#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/ir/known.h"
#include "daemon/compiler/lower/rule.h"
#include "daemon/compiler/passes/passes.h"

static bool is_attention(const Node *step) {
    return step->op == OP_LIBRARY && plan_is_attention(step->with.library->op) &&
           step->operands[0]->sizes.rank == 4;
}

bool attention_is_dictated(const Ir *ir) {
    return ir->session->graph->library_attention && ir->session->options->hosted;
}

const Node *attention_step_of(const Node *node) {
    const Node *result = formula_is_library_attention(node) ? node->operands[0] : NULL;
    return result && result->op == OP_RESULT && is_attention(result->operands[0])
               ? result->operands[0]
               : NULL;
}

Node *attention_unpinned(Ir *ir, Node *x) {
    if (x->op == OP_COPY && x->with.purpose == COPY_LAYOUT)
        return x->operands[0];
    Node *source = x->op == OP_VIEW ? attention_unpinned(ir, x->operands[0]) : NULL;
    return source && source != x->operands[0] ? ir_review(ir, x, source) : x;
}

/* A causal kernel may scale its scores after it has hidden some. */
static bool keeps_hidden(const Gcd__Library *library) {
    return library->n_reals < 2 || (float)library->reals[1] >= FLT_MIN;
}

static void drop_mask(Ir *ir, Node *step) {
    const Node *mask = step->operands[3];
    const Expr *queries = step->operands[0]->sizes.at[2], *keys = step->operands[1]->sizes.at[2];
    int last = mask->sizes.rank - 1;
    Dims index = known_any_index(mask);
    Known bias = known_at(ir, mask, &index);
    bool is_causal = keeps_hidden(step->with.library) && last > 0 && queries == keys &&
                     mask->sizes.at[last - 1] == queries && mask->sizes.at[last] == keys &&
                     known_by_test(&bias, expr_sub(index.at[last - 1], index.at[last])) &&
                     bias.no <= FLASH_FAINT;
    if (!(is_causal || known_is_constant(bias)) || bias.yes != 0 ||
        !session_applies(ir->session, PASS_LEAN_ATTENTION, step->call))
        return;
    Gcd__Library *library = arena_copy(ir->arena, step->with.library, sizeof *library);
    int64_t causal = is_causal || library->integers[0];
    library->integers = arena_copy(ir->arena, &causal, sizeof causal);
    step->with.library = library;
    step->count = 3;
}

/* Dense, and with its heads inside the positions if it lies so now. */
static Node *pinned(Ir *ir, Node *x) {
    Order order = ir_order(x).at[1] == 2 ? (Order){{0, 2, 1, 3}} : order_row_major();
    return ir_pin(ir, x, dims_dense(&x->sizes, order));
}

/* The node states the derivative of a step's result, by its query, key and value. */
static void share_heads(Ir *ir, Node *derived) {
    Node **of = derived->operands, *key = of[2], *value = of[3];
    const Node *result = of[0], *step = result->operands[0];
    if (step->with.library->op == GCD__LIBRARY__OP__ATTENTION_EFFICIENT ||
        !flash_distinct_heads(ir, &key, &value) ||
        !session_applies(ir->session, PASS_LEAN_ATTENTION, step->call))
        return;
    Node *operands[] = {step->operands[0], NULL, NULL, step->count > 3 ? step->operands[3] : NULL};
    operands[1] = pinned(ir, of[2] = key);
    operands[2] = pinned(ir, of[3] = value);
    of[0] = ir_result(ir, ir_library(ir, step->with.library, step->count, operands), 0,
                      result->dtype, result->sizes, result->strides);
}

static Node *make_lean(Ir *ir, Node *node, void *context) {
    (void)context;
    if (is_attention(node) && node->count > 3)
        drop_mask(ir, node);
    if (attention_step_of(node))
        share_heads(ir, node);
    return node;
}

void lean_attention(Ir *ir) {
    ir_rewrite(ir, make_lean, NULL);
}
