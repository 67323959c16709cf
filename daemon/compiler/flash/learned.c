/* The parts of a formula that need a gradient, such as a learned bias. A graph works them out for
 * every score, by views, gathers and pointwise nodes. Here those are restated over the scores' own
 * sizes, down to the small tensors that they read. A kernel can then add each score's share to the
 * gradient of the element that it read. */
#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/ir/formula.h"

enum { MOST_VISITS = 64 };

typedef struct {
    Ir *ir;
    Flash *flash;
    const bool *is_active; /* by id */
    Dims sizes;
    int visits;
} Lifting;

/* For each score, an element of a node. */
typedef struct {
    Node *at[MAX_DIMS];
} Index;

static Node *number(const Lifting *l, const Expr *value) {
    return ir_expand(l->ir, ir_size(l->ir, value), l->sizes);
}

static Node *add_multiple(const Lifting *l, Node *sum, Node *index, const Expr *factor) {
    return expr_is(factor, 0) ? sum : op2(l, OP_ADD, sum, mul(l, index, number(l, factor)));
}

static Node *read(Lifting *l, Node *x, Index index) {
    Ir *ir = l->ir;
    bool is_learned = l->is_active[x->id];
    if (!x->sizes.rank) {
        x = ir_unsqueeze(ir, x, 0);
        index.at[0] = number(l, ir_int(ir, 0));
    }
    Node *element = ir_gather(ir, x, l->sizes, index.at);
    if (!is_learned)
        return element;
    Dims strides = dims_dense(&x->sizes, order_row_major());
    Node *place = number(l, ir_int(ir, 0));
    for (int d = 0; d < strides.rank; d++)
        place = add_multiple(l, place, index.at[d], strides.at[d]);
    PUSH(ir->arena, l->flash->learned, x);
    PUSH(ir->arena, l->flash->learned, element);
    PUSH(ir->arena, l->flash->learned, place);
    return element;
}

static Index through_view(const Lifting *l, const Map *map, const Index *index) {
    Index source;
    for (int d = 0; d < map->start.rank; d++)
        source.at[d] = number(l, map->start.at[d]);
    for (int k = 0; k < map->step.rank; k++)
        if (!expr_is(map->step.at[k], 0))
            source.at[map->axis[k]] =
                add_multiple(l, source.at[map->axis[k]], index->at[k], map->step.at[k]);
    return source;
}

/* False unless it only adds or drops dimensions of size 1. */
static bool through_reshape(const Lifting *l, const Node *x, const Index *index, Index *source) {
    const Dims *from = &x->operands[0]->sizes;
    for (int d = 0, k = 0; d < from->rank; d++) {
        while (k < x->sizes.rank && expr_is(x->sizes.at[k], 1))
            k++;
        if (expr_is(from->at[d], 1))
            source->at[d] = number(l, ir_int(l->ir, 0));
        else if (k < x->sizes.rank && x->sizes.at[k] == from->at[d])
            source->at[d] = index->at[k++];
        else
            return false;
    }
    return true;
}

static Node *lift(Lifting *l, Node *x, Index index) {
    Ir *ir = l->ir;
    Index source;
    if (!l->is_active[x->id] || l->visits++ > MOST_VISITS)
        return read(l, x, index);
    if (x->op == OP_VIEW)
        return lift(l, x->operands[0], through_view(l, x->with.map, &index));
    if (x->op == OP_RESHAPE && through_reshape(l, x, &index, &source))
        return lift(l, x->operands[0], source);
    if (expr_hint(ir_numel(ir, x)) < expr_hint(expr_mul(l->sizes.at[2], l->sizes.at[3])))
        return read(l, x, index);
    if (x->op == OP_GATHER) {
        for (int i = 1; i < x->count; i++)
            source.at[i - 1] = read(l, x->operands[i], index);
        return lift(l, x->operands[0], source);
    }
    if (ir_class(x) != CLASS_POINTWISE && !ir_is_slope(x))
        return read(l, x, index);
    Node **operands = NEW_ARRAY(ir->arena, Node *, (size_t)x->count);
    for (int i = 0; i < x->count; i++)
        operands[i] = lift(l, x->operands[i], index);
    return ir_add(ir, (Node){x->op, x->dtype, l->sizes, x->count, operands, x->with});
}

Node *flash_lift_learned(Ir *ir, Flash *flash, Node *x, const bool *is_active) {
    Lifting l = {ir, flash, is_active, x->sizes};
    Index index;
    for (int d = 0; d < x->sizes.rank; d++)
        index.at[d] = ir_iota(ir, x->sizes, d);
    return lift(&l, x, index);
}
