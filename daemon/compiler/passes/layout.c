/* Where a step needs its operands in memory: copies are added where they must be, and dropped where
 * the data would lie in the right form anyway. */
#include "daemon/compiler/passes/passes.h"

/* Whether dimension `inner` is contiguous, and its runs do not overlap along `outer`. */
static bool has_runs(const Node *x, int inner, int outer) {
    const Dims *strides = &x->place.strides;
    return (expr_is(x->sizes.at[inner], 1) || expr_is(strides->at[inner], 1)) &&
           (expr_is(x->sizes.at[outer], 1) ||
            expr_proves_le(x->sizes.at[inner], strides->at[outer]));
}

static bool suits_matmul(const Node *x) {
    if (!x->place.base)
        return false;
    return x->sizes.rank == 1 ? expr_is(x->place.strides.at[0], 1)
                              : has_runs(x, 2, 1) || has_runs(x, 1, 2);
}

static Node *place_node(Program *p, Node *node, void *context) {
    (void)context;
    for (int i = 0; node->op == OP_MATMUL && i < node->count; i++) {
        Node *x = node->operands[i];
        if (suits_matmul(x))
            continue;
        Order order = order_row_major();
        if (x->sizes.rank == 3 && ir_order(x).at[2] == 1)
            order = (Order){{0, 2, 1}};
        node->operands[i] = ir_copy(p, x, dims_dense(&x->sizes, order), COPY_LAYOUT);
    }
    return node;
}

void place_operands(Program *p) {
    ir_rewrite(p, place_node, NULL);
}

/* An output takes over a whole buffer that no other output will be given, and likewise what is
 * saved. */
static bool can_hand_over(Program *p, const Node *copy, const Place *place, Table *handed) {
    const Node *base = place->base;
    const uintptr_t key[] = {(uintptr_t)base, copy->with.purpose};
    void **slot = table_slot(p->arena, handed, key, sizeof key);
    if (*slot || base->op == OP_INPUT || !expr_is(place->offset, 0) ||
        dims_span(p->algebra, &base->sizes, &base->strides) !=
            dims_span(p->algebra, &copy->sizes, &copy->strides))
        return false;
    *slot = handed;
    return true;
}

static Node *elide(Program *p, Node *node, void *handed) {
    if (node->op != OP_COPY || node->with.purpose == COPY_PRIVATE)
        return node;
    const Place *place = &node->operands[0]->place;
    if (!place->base || !dims_same_layout(&node->sizes, &node->strides, &place->strides) ||
        !expr_is_multiple(place->offset, ALIGNMENT / dtype_info(node->dtype)->bytes))
        return node;
    if (node->with.purpose != COPY_LAYOUT && !can_hand_over(p, node, place, handed))
        return node;
    if (!job_applies(p->job, PASS_ELIDE_COPIES, node->call))
        return node;
    return ir_add(
        p, (Node){OP_ALIAS, node->dtype, node->sizes, 1, node->operands, .strides = node->strides});
}

void elide_copies(Program *p) {
    Table handed = {0};
    ir_rewrite(p, elide, &handed);
}
