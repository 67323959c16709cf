/* What bulk copies need of a product's operands. */
#include "common/abilities.h"
#include "daemon/compiler/gemm/gemm.h"

enum { UNIT = 8 }; /* elements in 16 bytes */

static bool is_side(const Expr *size, int64_t least) {
    return expr_is_constant(size) && size->min >= least && size->min % UNIT == 0 &&
           size->min <= NARROW_LIMIT;
}

bool gemm_is_available(const Ir *ir, DType dtype) {
    return (dtype == BF16 || dtype == F16) && ir->session->target->capability == 90 &&
           abilities_have(ir->session->options->abilities, ABILITY_tiles);
}

bool gemm_suits(const Ir *ir, const Node *node) {
    const Expr *const *size = node->sizes.at;
    return node->op == OP_MATMUL && gemm_is_available(ir, node->dtype) && expr_is(size[0], 1) &&
           is_side(size[1], GEMM_ROWS) && is_side(size[2], GEMM_DEPTH) &&
           is_side(node->operands[0]->sizes.at[2], UNIT);
}

/* All terms lie as the first does. A copy can start anywhere only in a tensor's outer dimensions.
 */
bool gemm_is_transposed(const Node *product, int operand) {
    if (gemm_grouping(product) == GEMM_SUM_GROUPS || (gemm_grouping(product) && operand == 0))
        return gemm_grouping(product) == GEMM_SUM_GROUPS && operand == 0;
    return ir_order(product->operands[operand % 2]).at[2] == 1;
}

static Order order_of_operand(const Node *product, int i) {
    bool is_matrix = product->operands[i]->sizes.rank == 3;
    return is_matrix && gemm_is_transposed(product, i) ? (Order){{0, 2, 1}} : order_row_major();
}

static bool lies_right(const Ir *ir, const Node *x, Order order) {
    const Location *at = &x->location;
    int input = at->base ? ir_input_of(at->base) : -1, last = x->sizes.rank - 1;
    if (!at->base || !expr_is_multiple(at->offset, UNIT) ||
        (input >= 0 && !ir_input_is_aligned(ir, input)) ||
        !expr_is(at->strides.at[order.at[last]], 1))
        return false;
    for (int i = 0; i < last; i++) {
        const Expr *stride = at->strides.at[order.at[i]];
        if (!expr_is(x->sizes.at[order.at[i]], 1) &&
            (stride->min < 1 || !expr_is_multiple(stride, UNIT)))
            return false;
    }
    return true;
}

bool gemm_can_read(const Ir *ir, const Node *matmul) {
    for (int i = 0; i < matmul->count; i++)
        if (!lies_right(ir, matmul->operands[i], order_of_operand(matmul, i)))
            return false;
    return true;
}

static Node *place(Ir *ir, Node *node, void *context) {
    (void)context;
    for (int i = 0; gemm_is_product(node) && gemm_needs_kernel(node) && i < node->count; i++) {
        Node *x = node->operands[i];
        Order order = order_of_operand(node, i);
        if (!lies_right(ir, x, order))
            node->operands[i] = ir_copy(ir, x, dims_dense(&x->sizes, order), COPY_PRIVATE);
    }
    return node;
}

void gemm_place_operands(Ir *ir) {
    ir_rewrite(ir, place, NULL);
}
