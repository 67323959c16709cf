/* The fast matrix kernels need rows that start at multiples of 16 bytes, and are three or more
 * times as fast as the others (H100, bf16). So a large product of other sizes is padded with zeros,
 * and its result is a slice. This comes before differentiation, so the gradients are padded too. */
#include "daemon/compiler/passes/passes.h"

enum { SHORTEST_SIDE = 256 }; /* below this the copies cost more than they save */

static Node *padded(Ir *ir, Node *x, Dims sizes) {
    return dims_equal(&x->sizes, &sizes)
               ? x
               : ir_pad(ir, x, sizes, dims_filled(sizes.rank, ir_int(ir, 0)), (Number){0});
}

static const Expr *rounded_up(Ir *ir, const Expr *size, int unit) {
    return expr_is_constant(size) ? expr_times(expr_ceil_div(size, ir_int(ir, unit)), unit) : size;
}

static Node *pad(Ir *ir, Node *node, void *context) {
    (void)context;
    int bytes = dtype_info(node->dtype)->bytes;
    if (node->op != OP_MATMUL || !(bytes == 2 || (node->dtype == F32 && ir->session->graph->tf32)))
        return node;
    Node *a = node->operands[0], *b = node->operands[1];
    const Expr *batch = a->sizes.at[0], *m = a->sizes.at[1], *k = a->sizes.at[2],
               *n = b->sizes.at[2];
    const Expr *full_k = rounded_up(ir, k, ALIGNMENT / bytes),
               *full_n = rounded_up(ir, n, ALIGNMENT / bytes);
    if ((k == full_k && n == full_n) || expr_hint(m) < SHORTEST_SIDE ||
        expr_hint(k) < SHORTEST_SIDE || expr_hint(n) < SHORTEST_SIDE ||
        !session_applies(ir->session, PASS_PAD, node->call))
        return node;
    a = padded(ir, a, DIMS(batch, m, full_k));
    b = padded(ir, b, DIMS(batch, full_k, full_n));
    Node *bias = node->count > 2 ? padded(ir, node->operands[2], DIMS(full_n)) : NULL;
    return ir_slice(ir, ir_matmul(ir, a, b, bias), 2, ir_int(ir, 0), n, ir_int(ir, 1));
}

void pad_products(Ir *ir) {
    ir_rewrite(ir, pad, NULL);
}
