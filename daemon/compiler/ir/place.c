/* Gives each node the layout that it would have in memory. Like eager PyTorch, a result follows
 * the layout of its operands, so views that are free there are free here. */
#include "daemon/compiler/ir/ir.h"

Order ir_order(const Node *node) {
    return order_of(&node->sizes, &node->strides);
}

/* Strides for other sizes over the same elements. Each run of dimensions that follow one another
 * in memory can be cut anew; a new dimension cannot span two runs. */
static bool restride(Program *p, const Dims *from, const Dims *strides, const Dims *to, Dims *out) {
    *out = dims_dense(to, order_row_major());
    if (expr_is(dims_product(p->algebra, to), 0))
        return true;
    int d = from->rank - 1, k = to->rank - 1;
    for (;;) {
        while (d >= 0 && expr_is(from->at[d], 1))
            d--;
        if (d < 0)
            return true;
        const Expr *unit = strides->at[d], *run = ir_int(p, 1), *covered = run;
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

static Place place_view(Program *p, const Node *node) {
    const Node *source = node->operands[0];
    Place from = source->place, place = from;
    if (node->op == OP_ALIAS) {
        place.strides = node->strides;
    } else if (node->op == OP_RESHAPE) {
        if (!restride(p, &source->sizes, &from.strides, &node->sizes, &place.strides))
            place = (Place){NULL, dims_dense(&node->sizes, order_row_major()), from.offset};
    } else {
        const Map *map = node->with.map;
        place.offset = expr_add(from.offset, index_flatten(p->algebra, &map->start, &from.strides));
        place.strides = map->step;
        for (int k = 0; k < node->sizes.rank; k++) {
            const Expr *step = map->step.at[k];
            if (step->min < 0) {
                place.base = NULL;
                step = expr_times(step, -1);
            }
            if (!expr_is(step, 0))
                place.strides.at[k] = expr_mul(step, from.strides.at[map->axis[k]]);
        }
    }
    return place;
}

/* Whether the node's layout says something about every dimension. */
static bool has_opinion(const Node *node) {
    if (node->place.base && ir_class(node->place.base) == CLASS_SOURCE)
        return false;
    for (int d = 0; d < node->sizes.rank; d++)
        if (expr_is(node->place.strides.at[d], 0) && !expr_is(node->sizes.at[d], 1))
            return false;
    return true;
}

static Order choose_order(const Node *node) {
    if (ir_class(node) == CLASS_VIEW)
        return order_of(&node->sizes, &node->place.strides);
    for (int i = 0; node->op != OP_GATHER && i < node->count; i++)
        if (node->operands[i]->sizes.rank == node->sizes.rank && has_opinion(node->operands[i]))
            return ir_order(node->operands[i]);
    return order_row_major();
}

void ir_place(Program *p, Node *node) {
    OpClass class = ir_class(node);
    bool given = class == CLASS_MEMORY || class == CLASS_STORE || class == CLASS_STEP ||
                 node->op == OP_ALIAS;
    if (class == CLASS_MARK) {
        node->place = node->operands[0]->place;
        node->strides = node->operands[0]->strides;
        return;
    }
    if (node->op == OP_SCATTER)
        node->strides = dims_dense(&node->sizes, ir_order(node->operands[0]));
    if (class == CLASS_VIEW)
        node->place = place_view(p, node);
    if (!given)
        node->strides = dims_dense(&node->sizes, choose_order(node));
    if (class != CLASS_VIEW)
        node->place = (Place){node, node->strides, ir_int(p, 0)};
}
