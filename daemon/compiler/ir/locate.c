/* Gives each node the layout that it would have in memory. Like eager PyTorch, a result follows
 * the layout of its operands, so views that are free there are free here. */
#include "daemon/compiler/ir/ir.h"

Order ir_order(const Node *node) {
    return order_of(&node->sizes, &node->strides);
}

/* Strides for other sizes over the same elements. Each run of dimensions that follow one another
 * in memory can be cut anew; a new dimension cannot span two runs. */
static bool restride(Ir *ir, const Dims *from, const Dims *strides, const Dims *to, Dims *out) {
    *out = dims_dense(to, order_row_major());
    if (expr_is(dims_product(ir->algebra, to), 0))
        return true;
    int d = from->rank - 1, k = to->rank - 1;
    for (;;) {
        while (d >= 0 && expr_is(from->at[d], 1))
            d--;
        if (d < 0)
            return true;
        const Expr *unit = strides->at[d], *run = ir_int(ir, 1), *covered = run;
        for (; d >= 0 && (expr_is(from->at[d], 1) || strides->at[d] == expr_mul(unit, run)); d--)
            run = expr_mul(run, from->at[d]);
        for (; k >= 0 && (covered != run || expr_is(to->at[k], 1)); k--) {
            out->at[k] = expr_mul(unit, covered);
            covered = expr_mul(covered, to->at[k]);
        }
        if (covered != run)
            return false;
    }
}

Location location_reshape(Ir *ir, Location from, const Dims *old_sizes, const Dims *sizes) {
    Location location = from;
    if (restride(ir, old_sizes, &from.strides, sizes, &location.strides))
        return location;
    return (Location){NULL, dims_dense(sizes, order_row_major()), from.offset};
}

Location location_select(Ir *ir, Location from, const Map *map) {
    const Expr *skipped = index_flatten(ir->algebra, &map->start, &from.strides);
    Location location = {from.base, map->step, expr_add(from.offset, skipped)};
    for (int k = 0; k < map->step.rank; k++) {
        const Expr *step = map->step.at[k];
        if (step->min < 0) {
            location.base = NULL;
            step = expr_times(step, -1);
        }
        if (!expr_is(step, 0))
            location.strides.at[k] = expr_mul(step, from.strides.at[map->axis[k]]);
    }
    return location;
}

static Location locate_view(Ir *ir, const Node *node) {
    const Node *source = node->operands[0];
    if (node->op == OP_ALIAS)
        return (Location){source->location.base, node->strides, source->location.offset};
    return node->op == OP_RESHAPE
               ? location_reshape(ir, source->location, &source->sizes, &node->sizes)
               : location_select(ir, source->location, node->with.map);
}

/* Whether the node's layout says something about every dimension. */
static bool has_opinion(const Node *node) {
    if (node->location.base && ir_class(node->location.base) == CLASS_SOURCE)
        return false;
    for (int d = 0; d < node->sizes.rank; d++)
        if (expr_is(node->location.strides.at[d], 0) && !expr_is(node->sizes.at[d], 1))
            return false;
    return true;
}

/* As in eager, rows that are joined end to end lie together, unless their tensor may have its
 * channels last. Rotary embeddings' tables are made so, from a transposed product. */
static bool joins_rows(const Node *node) {
    int last = node->sizes.rank - 1;
    return node->op == OP_UPDATE && last > 0 && last < 3 && !has_opinion(node->operands[0]) &&
           node->operands[1]->sizes.rank == last + 1 &&
           node->operands[1]->sizes.at[last] != node->sizes.at[last] &&
           ir_order(node->operands[1]).at[last] != last;
}

/* An update may put its piece's dimensions in other places, as a slice's gradient after a transpose
 * does. */
static Order order_of_piece(const Node *update) {
    const Node *piece = update->operands[1];
    const Map *map = update->with.map;
    Dims strides = dims_filled(update->sizes.rank, expr_int(map->start.at[0]->algebra, 0));
    bool moves = false;
    for (int k = 0; k < piece->sizes.rank; k++) {
        if (!expr_is(map->step.at[k], 0)) {
            strides.at[map->axis[k]] = piece->strides.at[k];
            moves |= map->axis[k] != k;
        }
    }
    return moves ? order_of(&update->sizes, &strides) : ir_order(piece);
}

static Order choose_order(const Node *node) {
    if (joins_rows(node))
        return order_row_major();
    if (ir_class(node) == CLASS_VIEW)
        return order_of(&node->sizes, &node->location.strides);
    for (int i = 0; node->op != OP_GATHER && i < node->count; i++)
        if (node->operands[i]->sizes.rank == node->sizes.rank && has_opinion(node->operands[i]))
            return node->op == OP_UPDATE && i ? order_of_piece(node) : ir_order(node->operands[i]);
    return order_row_major();
}

void ir_locate(Ir *ir, Node *node) {
    OpClass class = ir_class(node);
    bool given = class == CLASS_MEMORY || class == CLASS_STORE || class == CLASS_STEP ||
                 class == CLASS_MATRIX || node->op == OP_ALIAS;
    node->is_virtual = node->op == OP_SCORE;
    int values = node->op == OP_FLASH ? 0 : class == CLASS_MARK ? 1 : node->count;
    for (int i = 0; i < values; i++)
        node->is_virtual |= node->operands[i]->is_virtual;
    if (class == CLASS_MARK) {
        node->location = node->operands[0]->location;
        node->strides = node->operands[0]->strides;
        return;
    }
    if (node->op == OP_SCATTER)
        node->strides = dims_dense(&node->sizes, ir_order(node->operands[0]));
    if (class == CLASS_VIEW)
        node->location = locate_view(ir, node);
    if (!given)
        node->strides = dims_dense(&node->sizes, choose_order(node));
    if (class != CLASS_VIEW)
        node->location = (Location){node, node->strides,
                                    node->op == OP_REREAD ? node->with.size : ir_int(ir, 0)};
}
