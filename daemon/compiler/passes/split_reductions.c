/* A block reduces whole rows, so a few long rows would leave most of the GPU idle, and a very long
 * one would pile up rounding error in each thread. Such a reduction becomes one over pieces of each
 * row, and a second over the pieces' results. */
#include "daemon/compiler/passes/passes.h"
#include "daemon/compiler/schedule/schedule.h"

enum {
    LONGEST_WHOLE_ROW = 1 << 15, /* one block keeps this much on chip */
    LONGEST_ROW = 1 << 18,
    SHORTEST_ROW_PIECE = 1 << 12,
    LONGEST_WHOLE_COLUMN = 1 << 10,
    LONGEST_COLUMN = 1 << 14,
    SHORTEST_COLUMN_PIECE = 1 << 7,
    COLUMNS_PER_BLOCK = 64,
    BLOCKS_PER_PROCESSOR = 4,
};

static int64_t count_pieces(const Program *p, const Node *node, int64_t length) {
    bool by_row = reduces_rows(node);
    int64_t results = expr_hint(ir_numel(p, node));
    int64_t blocks = by_row ? results : results / COLUMNS_PER_BLOCK + 1;
    if (results < 1 || length <= (by_row ? LONGEST_WHOLE_ROW : LONGEST_WHOLE_COLUMN))
        return 1;
    int64_t for_speed = (int64_t)p->job->target->processors * BLOCKS_PER_PROCESSOR / blocks;
    int64_t for_accuracy = length / (by_row ? LONGEST_ROW : LONGEST_COLUMN);
    int64_t most = length / (by_row ? SHORTEST_ROW_PIECE : SHORTEST_COLUMN_PIECE);
    int64_t pieces = for_speed < BLOCKS_PER_PROCESSOR ? 1 : for_speed < most ? for_speed : most;
    return pieces > for_accuracy ? pieces : for_accuracy;
}

/* Pieces that divide the row need no padding, so what feeds the reduction can still fuse with it.
 */
static const Expr *piece_length(const Expr *length, int64_t *pieces) {
    for (int64_t count = *pieces; count > *pieces / 2 && *pieces - count < 4096; count--)
        if (expr_is_multiple(length, count * MAX_LANES))
            return expr_over(length, *pieces = count);
    const Expr *unit = expr_int(length->algebra, *pieces * MAX_LANES);
    return expr_times(expr_ceil_div(length, unit), MAX_LANES);
}

static Node *split(Program *p, Node *node, void *context) {
    (void)context;
    if (node->op != OP_REDUCE)
        return node;
    Node *x = node->operands[0];
    Dims reduced = dims_select(&x->sizes, node->with.axes);
    const Expr *length = dims_product(p->algebra, &reduced);
    int64_t pieces = count_pieces(p, node, expr_hint(length));
    if (pieces < 2 || x->sizes.rank + 2 > MAX_DIMS || !job_applies(p->job, PASS_SPLIT))
        return node;

    /* The reduced dimensions become one, where the innermost of them lies in memory. */
    Order memory = ir_order(x), order = order_row_major(), back = order;
    int rank = x->sizes.rank, innermost = rank - 1, filled = 0;
    while (!axes_have(node->with.axes, memory.at[innermost]))
        innermost--;
    for (int group = 0; group < 3; group++)
        for (int i = 0; i < rank; i++)
            if (group == (axes_have(node->with.axes, memory.at[i]) ? 1 : i < innermost ? 0 : 2))
                order.at[filled++] = memory.at[i];
    for (int i = 0; i < rank; i++)
        back.at[order.at[i]] = i;
    x = ir_permute(p, x, order);
    int dim = innermost + 1 - reduced.rank;
    Axes merged = axes_all(reduced.rank) << dim;
    Dims kept = dims_select(&x->sizes, ~merged), flat = kept, padded = kept, cut = kept;
    Dims result = x->sizes;
    for (int d = dim; d <= innermost; d++)
        result.at[d] = ir_int(p, 1);

    const Expr *each = piece_length(length, &pieces);
    dims_insert(&flat, dim, length);
    dims_insert(&padded, dim, expr_times(each, pieces));
    dims_insert(&cut, dim, each);
    dims_insert(&cut, dim, ir_int(p, pieces));
    Op combiner = node->with.combiner;
    x = ir_pad(p, ir_reshape(p, x, flat), padded, dims_filled(flat.rank, ir_int(p, 0)),
               op_identity(combiner, x->dtype));
    x = ir_reduce(p, combiner, ir_reshape(p, x, cut), 2u << dim);
    x = ir_reduce(p, combiner, x, 1u << dim);
    return ir_permute(p, ir_reshape(p, x, result), back);
}

void split_reductions(Program *p) {
    ir_rewrite(p, split, NULL);
}
