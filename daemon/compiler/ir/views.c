/* Makers of the nodes that only move elements about, and the maps that describe how. */
#include "daemon/compiler/ir/ir.h"

Map map_identity(const Ir *ir, int rank) {
    Map map = {dims_filled(rank, ir_int(ir, 0)), dims_filled(rank, ir_int(ir, 1))};
    for (int d = 0; d < rank; d++)
        map.axis[d] = d;
    return map;
}

Dims map_apply(const Map *map, const Dims *index) {
    Dims source = map->start;
    for (int k = 0; k < index->rank; k++) {
        const Expr **along = &source.at[map->axis[k]];
        if (!expr_is(map->step.at[k], 0))
            *along = expr_add(*along, expr_mul(index->at[k], map->step.at[k]));
    }
    return source;
}

Map map_compose(const Map *outer, const Map *inner) {
    Map map = {map_apply(inner, &outer->start), outer->step};
    for (int k = 0; k < map.step.rank; k++) {
        if (expr_is(outer->step.at[k], 0))
            continue;
        map.step.at[k] = expr_mul(outer->step.at[k], inner->step.at[outer->axis[k]]);
        map.axis[k] = inner->axis[outer->axis[k]];
    }
    return map;
}

bool map_is_injective(const Map *map, const Dims *sizes) {
    Axes taken = 0;
    for (int k = 0; k < sizes->rank; k++) {
        if (expr_is(sizes->at[k], 1))
            continue;
        if (map->step.at[k]->min <= 0 || axes_have(taken, map->axis[k]))
            return false;
        taken |= 1u << map->axis[k];
    }
    return true;
}

/* Equal maps become one pointer. A dimension of size 1 never steps. */
static const Map *intern(Ir *ir, const Map *given, const Dims *sizes) {
    Map map = {given->start, given->step};
    uintptr_t key[1 + 3 * MAX_DIMS] = {(uintptr_t)map.start.rank};
    size_t length = 1;
    for (int d = 0; d < map.start.rank; d++)
        key[length++] = (uintptr_t)map.start.at[d];
    for (int k = 0; k < sizes->rank; k++) {
        if (expr_is(sizes->at[k], 1))
            map.step.at[k] = ir_int(ir, 0);
        map.axis[k] = expr_is(map.step.at[k], 0) ? 0 : given->axis[k];
        key[length++] = (uintptr_t)map.step.at[k];
        key[length++] = (uintptr_t)map.axis[k];
    }
    void **slot = table_slot(ir->arena, ir->maps, key, length * sizeof *key);
    if (!*slot)
        *slot = arena_copy(ir->arena, &map, sizeof map);
    return *slot;
}

Node *ir_view(Ir *ir, Node *x, Dims sizes, Map map) {
    const Map *kept = intern(ir, &map, &sizes);
    if (dims_equal(&sizes, &x->sizes)) {
        Map identity = map_identity(ir, sizes.rank);
        if (kept == intern(ir, &identity, &sizes))
            return x;
    }
    return ir_add(ir, (Node){OP_VIEW, x->dtype, sizes, 1, &x, .with.map = kept});
}

Node *ir_reshape(Ir *ir, Node *x, Dims sizes) {
    if (dims_equal(&sizes, &x->sizes))
        return x;
    if (dims_product(ir->algebra, &sizes) != ir_numel(ir, x))
        arena_fail(ir->arena, ERROR_INVALID, "sizes %s cannot be reshaped to %s",
                   dims_text(ir->arena, &x->sizes), dims_text(ir->arena, &sizes));
    return ir_add(ir, (Node){OP_RESHAPE, x->dtype, sizes, 1, &x});
}

Node *ir_review(Ir *ir, const Node *view, Node *x) {
    return view->op == OP_RESHAPE ? ir_reshape(ir, x, view->sizes)
                                  : ir_view(ir, x, view->sizes, *view->with.map);
}

Node *ir_permute(Ir *ir, Node *x, Order order) {
    Dims sizes = x->sizes;
    Map map = map_identity(ir, sizes.rank);
    for (int k = 0; k < sizes.rank; k++)
        sizes.at[k] = x->sizes.at[map.axis[k] = order.at[k]];
    return ir_view(ir, x, sizes, map);
}

Node *ir_transpose(Ir *ir, Node *x, int a, int b) {
    Order order = order_row_major();
    order.at[a] = b;
    order.at[b] = a;
    return ir_permute(ir, x, order);
}

Node *ir_expand(Ir *ir, Node *x, Dims sizes) {
    if (dims_equal(&sizes, &x->sizes))
        return x;
    int added = sizes.rank - x->sizes.rank;
    Map map = {dims_filled(x->sizes.rank, ir_int(ir, 0)), dims_filled(sizes.rank, ir_int(ir, 0))};
    for (int d = 0; d < x->sizes.rank; d++) {
        if (added < 0 || (x->sizes.at[d] != sizes.at[added + d] && !expr_is(x->sizes.at[d], 1)))
            arena_fail(ir->arena, ERROR_INVALID, "sizes %s cannot be expanded to %s",
                       dims_text(ir->arena, &x->sizes), dims_text(ir->arena, &sizes));
        map.axis[added + d] = d;
        map.step.at[added + d] = ir_int(ir, !expr_is(x->sizes.at[d], 1));
    }
    return ir_view(ir, x, sizes, map);
}

Node *ir_slice(Ir *ir, Node *x, int dim, const Expr *start, const Expr *count, const Expr *step) {
    Dims sizes = x->sizes;
    Map map = map_identity(ir, sizes.rank);
    sizes.at[dim] = count;
    map.start.at[dim] = start;
    map.step.at[dim] = step;
    return ir_view(ir, x, sizes, map);
}

Node *ir_flip(Ir *ir, Node *x, Axes axes) {
    for (int d = 0; d < x->sizes.rank; d++)
        if (axes_have(axes, d) && !expr_is(x->sizes.at[d], 0))
            x = ir_slice(ir, x, d, expr_plus(x->sizes.at[d], -1), x->sizes.at[d], ir_int(ir, -1));
    return x;
}

Node *ir_squeeze(Ir *ir, Node *x, Axes axes) {
    Dims sizes = dims_select(&x->sizes, ~axes);
    Map map = {dims_filled(x->sizes.rank, ir_int(ir, 0)), dims_filled(sizes.rank, ir_int(ir, 1))};
    for (int d = 0, k = 0; d < x->sizes.rank; d++)
        if (!axes_have(axes, d))
            map.axis[k++] = d;
    return ir_view(ir, x, sizes, map);
}

Node *ir_unsqueeze(Ir *ir, Node *x, int dim) {
    Dims sizes = x->sizes;
    dims_insert(&sizes, dim, ir_int(ir, 1));
    Map map = {dims_filled(x->sizes.rank, ir_int(ir, 0)), dims_filled(sizes.rank, ir_int(ir, 1))};
    for (int k = 0; k < sizes.rank; k++)
        map.axis[k] = k - (k > dim);
    return ir_view(ir, x, sizes, map);
}

Map map_invert(const Ir *ir, const Map *map, const Dims *sizes) {
    Map inverse = {dims_filled(sizes->rank, ir_int(ir, 0)),
                   dims_filled(map->start.rank, ir_int(ir, 0))};
    for (int k = 0; k < sizes->rank; k++) {
        if (expr_is(sizes->at[k], 1))
            continue;
        inverse.axis[map->axis[k]] = k;
        inverse.step.at[map->axis[k]] = ir_int(ir, 1);
    }
    return inverse;
}

Node *ir_update(Ir *ir, Node *x, Node *piece, Map map) {
    if (expr_is(ir_numel(ir, piece), 0))
        return x;
    if (!map_is_injective(&map, &piece->sizes))
        arena_fail(ir->arena, ERROR_UNSUPPORTED,
                   "it writes through a view that may overlap itself");
    if (ir_numel(ir, piece) == ir_numel(ir, x))
        return ir_view(ir, piece, x->sizes, map_invert(ir, &map, &piece->sizes));
    Attributes with = {.map = intern(ir, &map, &piece->sizes)};
    return ir_add(ir, (Node){OP_UPDATE, x->dtype, x->sizes, 2, (Node *[]){x, piece}, with});
}

Node *ir_pad(Ir *ir, Node *x, Dims sizes, Dims start, Number fill) {
    Map map = map_identity(ir, sizes.rank);
    map.start = start;
    return ir_update(ir, ir_constant(ir, x->dtype, sizes, fill), x, map);
}
