/* Where a step needs its operands in memory: copies are added where they must be, and dropped where
 * the data would lie in the right form anyway. */
#include "daemon/compiler/passes/passes.h"

/* Whether dimension `inner` is contiguous, and its runs do not overlap along `outer`. */
static bool has_runs(const Node *x, int inner, int outer) {
    const Dims *strides = &x->location.strides;
    return (expr_is(x->sizes.at[inner], 1) || expr_is(strides->at[inner], 1)) &&
           (expr_is(x->sizes.at[outer], 1) ||
            expr_proves_le(x->sizes.at[inner], strides->at[outer]));
}

static bool suits_matmul(const Node *x) {
    if (!x->location.base)
        return false;
    return x->sizes.rank == 1 ? expr_is(x->location.strides.at[0], 1)
                              : has_runs(x, 2, 1) || has_runs(x, 1, 2);
}

/* Of all of a batch of matrices. */
static bool is_transpose(const Node *x) {
    if (x->op != OP_VIEW || x->sizes.rank != 3 || x->operands[0]->sizes.rank != 3)
        return false;
    const Map *map = x->with.map;
    const Expr *const *from = x->operands[0]->sizes.at;
    return dims_equal(&x->sizes, &DIMS(from[0], from[2], from[1])) && map->axis[1] == 2 &&
           map->axis[2] == 1 && map->step.at[0]->min >= 0 && expr_is(map->step.at[1], 1) &&
           expr_is(map->step.at[2], 1);
}

/* Both gradients of a product read one matrix, one of them transposed. They share its copy. */
static Node *place(Ir *ir, Node *x) {
    bool is_by_columns = x->sizes.rank == 3 && ir_order(x).at[2] == 1;
    if (is_by_columns && is_transpose(x))
        return ir_review(ir, x, place(ir, x->operands[0]));
    Order order = is_by_columns ? (Order){{0, 2, 1}} : order_row_major();
    return ir_copy(ir, x, dims_dense(&x->sizes, order), COPY_LAYOUT);
}

static Node *place_node(Ir *ir, Node *node, void *context) {
    (void)context;
    for (int i = 0; node->op == OP_MATMUL && i < node->count; i++)
        if (!suits_matmul(node->operands[i]))
            node->operands[i] = place(ir, node->operands[i]);
    return node;
}

void place_operands(Ir *ir) {
    ir_rewrite(ir, place_node, NULL);
}

/* An output takes over a whole buffer that no other output will be given, and likewise what is
 * saved. */
static bool can_hand_over(Ir *ir, const Node *copy, const Location *location, Table *handed) {
    const Node *base = location->base;
    const uintptr_t key[] = {(uintptr_t)base, copy->with.purpose};
    void **slot = table_slot(ir->arena, handed, key, sizeof key);
    if (*slot || ir_input_of(base) >= 0 || !expr_is(location->offset, 0) ||
        dims_span(ir->algebra, &base->sizes, &base->strides) !=
            dims_span(ir->algebra, &copy->sizes, &copy->strides))
        return false;
    *slot = handed;
    return true;
}

static Node *elide(Ir *ir, Node *node, void *handed) {
    if (node->op != OP_COPY || node->with.purpose == COPY_PRIVATE)
        return node;
    const Location *location = &node->operands[0]->location;
    if (!location->base || !dims_same_layout(&node->sizes, &node->strides, &location->strides) ||
        !expr_is_multiple(location->offset, ALIGNMENT / dtype_info(node->dtype)->bytes))
        return node;
    if (node->with.purpose != COPY_LAYOUT && !can_hand_over(ir, node, location, handed))
        return node;
    if (!session_applies(ir->session, PASS_ELIDE_COPIES, node->call))
        return node;
    return ir_add(ir, (Node){OP_ALIAS, node->dtype, node->sizes, 1, node->operands,
                             .strides = node->strides});
}

void elide_copies(Ir *ir) {
    Table handed = {0};
    ir_rewrite(ir, elide, &handed);
}
