/* A block reduces whole rows, so a few long rows would leave most of the GPU idle, and a very long
 * one would pile up rounding error in each thread. Such a reduction becomes one over pieces of each
 * row, and a second over the pieces' results. */
#include "daemon/compiler/passes/passes.h"
#include "daemon/compiler/schedule/band.h"

enum {
    LONGEST_WHOLE_ROW = 1 << 15, /* one block finds this much again in its cache */
    LONGEST_ROW = 1 << 18,
    SHORTEST_ROW_PIECE = 1 << 12,
    LONGEST_WHOLE_COLUMN = 1 << 10,
    LONGEST_COLUMN = 1 << 14,
    SHORTEST_COLUMN_PIECE = 1 << 7,
    COLUMNS_PER_BLOCK = 64,
    BLOCKS_PER_PROCESSOR = 4,
};

static int64_t count_pieces(const Ir *ir, const Node *x, Axes axes) {
    Dims reduced = dims_select(&x->sizes, axes);
    int64_t length = expr_hint(dims_product(ir->algebra, &reduced));
    bool by_row = runs_along_rows(x, axes);
    Dims kept = dims_select(&x->sizes, ~axes);
    int64_t results = expr_hint(dims_product(ir->algebra, &kept));
    int64_t blocks = by_row ? results : results / COLUMNS_PER_BLOCK + 1;
    if (results < 1 || length <= (by_row ? LONGEST_WHOLE_ROW : LONGEST_WHOLE_COLUMN))
        return 1;
    int64_t for_speed = (int64_t)ir->session->target->processors * BLOCKS_PER_PROCESSOR / blocks;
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

static bool cut_into(Ir *ir, Node *x, Axes axes, int64_t pieces, const Number *fill, Cut *result) {
    Dims reduced = dims_select(&x->sizes, axes);
    const Expr *length = dims_product(ir->algebra, &reduced);
    if (pieces < 2 || x->sizes.rank + 2 > MAX_DIMS)
        return false;
    const Expr *each = piece_length(length, &pieces);
    if ((!fill && expr_times(each, pieces) != length) ||
        !session_applies(ir->session, PASS_SPLIT, ir->call))
        return false;

    /* The reduced dimensions become one, where the innermost of them lies in memory. */
    Order memory = ir_order(x), order = order_row_major(), back = order;
    int rank = x->sizes.rank, innermost = rank - 1, filled = 0;
    while (!axes_have(axes, memory.at[innermost]))
        innermost--;
    for (int group = 0; group < 3; group++)
        for (int i = 0; i < rank; i++)
            if (group == (axes_have(axes, memory.at[i]) ? 1 : i < innermost ? 0 : 2))
                order.at[filled++] = memory.at[i];
    for (int i = 0; i < rank; i++)
        back.at[order.at[i]] = i;
    x = ir_permute(ir, x, order);
    int dim = innermost + 1 - reduced.rank;
    Axes merged = axes_all(reduced.rank) << dim;
    Dims kept = dims_select(&x->sizes, ~merged), flat = kept, padded = kept, cut = kept;
    *result = (Cut){.dim = dim, x->sizes, back};
    for (int d = dim; d <= innermost; d++)
        result->result.at[d] = ir_int(ir, 1);

    dims_insert(&flat, dim, length);
    dims_insert(&padded, dim, expr_times(each, pieces));
    dims_insert(&cut, dim, each);
    dims_insert(&cut, dim, ir_int(ir, pieces));
    x = ir_reshape(ir, x, flat);
    if (!dims_equal(&flat, &padded))
        x = ir_pad(ir, x, padded, dims_filled(flat.rank, ir_int(ir, 0)), *fill);
    result->node = ir_reshape(ir, x, cut);
    return true;
}

bool cut_rows(Ir *ir, Node *x, Axes axes, const Number *fill, Cut *cut) {
    return cut_into(ir, x, axes, count_pieces(ir, x, axes), fill, cut);
}

Node *cut_restore(Ir *ir, const Cut *cut, Node *result) {
    return ir_permute(ir, ir_reshape(ir, result, cut->result), cut->back);
}

/* Set for each shape whose rows the IR reduces. */
static void **slot_for(Ir *ir, Table *shapes, const Expr *rows, const Expr *length) {
    const Expr *key[] = {rows, length};
    return table_slot(ir->arena, shapes, key, sizeof key);
}

/* A sum of columns is cut into bands if it might then share a kernel with a reduction of rows. */
static int64_t count_bands(Ir *ir, const Node *node, Table *shapes) {
    const Expr *rows = reduction_length(ir, node), *length = ir_numel(ir, node);
    int64_t band = band_choose(ir->session->target, rows, length);
    return band && !reduces_rows(node) && *slot_for(ir, shapes, rows, length) ? rows->min / band
                                                                              : 0;
}

static Node *split(Ir *ir, Node *node, void *shapes) {
    if (node->op != OP_REDUCE)
        return node;
    Op combiner = node->with.combiner;
    Node *x = node->operands[0];
    Number identity = op_identity(combiner, node->dtype);
    int64_t bands = count_bands(ir, node, shapes);
    Cut cut;
    if (!cut_into(ir, x, node->with.axes, bands ? bands : count_pieces(ir, x, node->with.axes),
                  &identity, &cut))
        return node;
    Node *pieces = ir_reduce(ir, combiner, cut.node, 2u << cut.dim);
    return cut_restore(ir, &cut, ir_reduce(ir, combiner, pieces, 1u << cut.dim));
}

void split_reductions(Ir *ir) {
    Table shapes = {0};
    EACH (node, ir->nodes)
        if (node->op == OP_REDUCE && reduces_rows(node))
            *slot_for(ir, &shapes, ir_numel(ir, node), reduction_length(ir, node)) = node;
    ir_rewrite(ir, split, &shapes);
}
