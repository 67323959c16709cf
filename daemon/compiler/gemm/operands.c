/* What bulk copies need of a product's operands. */
#include "common/abilities.h"
#include "daemon/compiler/gemm/gemm.h"

enum { UNIT = 8 }; /* elements in 16 bytes */

static bool is_side(const Expr *size, int64_t least) {
    return expr_is_constant(size) && size->min >= least && size->min % UNIT == 0 &&
           size->min <= NARROW_LIMIT;
}

bool gemm_suits(const Ir *ir, const Node *node) {
    const Session *session = ir->session;
    const Expr *const *size = node->sizes.at;
    return node->op == OP_MATMUL && (node->dtype == BF16 || node->dtype == F16) &&
           expr_is(size[0], 1) && is_side(size[1], GEMM_ROWS) && is_side(size[2], GEMM_DEPTH) &&
           is_side(node->operands[0]->sizes.at[2], UNIT) && session->target->capability == 90 &&
           abilities_have(session->options->abilities, ABILITY_tiles);
}

bool gemm_is_transposed(const Node *x) {
    return ir_order(x).at[2] == 1;
}

/* All terms lie as the first does. */
static Order order_of_operand(const Node *matmul, int i) {
    bool is_matrix = matmul->operands[i]->sizes.rank == 3;
    return is_matrix && gemm_is_transposed(matmul->operands[i % 2]) ? (Order){{0, 2, 1}}
                                                                    : order_row_major();
}

static bool lies_right(const Ir *ir, const Node *x, Order order) {
    const Location *at = &x->location;
    int input = at->base ? ir_input_of(at->base) : -1, last = x->sizes.rank - 1;
    if (!at->base || !expr_is_multiple(at->offset, UNIT) ||
        (input >= 0 && !ir_input_is_aligned(ir, input)) ||
        !expr_is(at->strides.at[order.at[last]], 1))
        return false;
    const Expr *between_rows = last ? at->strides.at[order.at[1]] : NULL;
    return !between_rows || (between_rows->min > 0 && expr_is_multiple(between_rows, UNIT));
}

bool gemm_can_read(const Ir *ir, const Node *matmul) {
    for (int i = 0; i < matmul->count; i++)
        if (!lies_right(ir, matmul->operands[i], order_of_operand(matmul, i)))
            return false;
    return true;
}

static Node *place(Ir *ir, Node *node, void *context) {
    (void)context;
    for (int i = 0; node->op == OP_MATMUL && gemm_count_terms(node) > 1 && i < node->count; i++) {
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
