/* Makers of the nodes that only move elements about, and the maps that describe how. */
#include "daemon/compiler/ir/ir.h"

Map map_identity(const Program *p, int rank) {
    Map map = {dims_filled(rank, ir_int(p, 0)), dims_filled(rank, ir_int(p, 1))};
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
static const Map *intern(Program *p, const Map *given, const Dims *sizes) {
    Map map = {given->start, given->step};
    uintptr_t key[1 + 3 * MAX_DIMS] = {(uintptr_t)map.start.rank};
    size_t length = 1;
    for (int d = 0; d < map.start.rank; d++)
        key[length++] = (uintptr_t)map.start.at[d];
    for (int k = 0; k < sizes->rank; k++) {
        if (expr_is(sizes->at[k], 1))
            map.step.at[k] = ir_int(p, 0);
        map.axis[k] = expr_is(map.step.at[k], 0) ? 0 : given->axis[k];
        key[length++] = (uintptr_t)map.step.at[k];
        key[length++] = (uintptr_t)map.axis[k];
    }
    void **slot = table_slot(p->arena, p->maps, key, length * sizeof *key);
    if (!*slot)
        *slot = arena_copy(p->arena, &map, sizeof map);
    return *slot;
}

Node *ir_view(Program *p, Node *x, Dims sizes, Map map) {
    const Map *kept = intern(p, &map, &sizes);
    if (dims_equal(&sizes, &x->sizes)) {
        Map identity = map_identity(p, sizes.rank);
        if (kept == intern(p, &identity, &sizes))
            return x;
    }
    return ir_add(p, (Node){OP_VIEW, x->dtype, sizes, 1, &x, .with.map = kept});
}

Node *ir_reshape(Program *p, Node *x, Dims sizes) {
    if (dims_equal(&sizes, &x->sizes))
        return x;
    if (dims_product(p->algebra, &sizes) != ir_numel(p, x))
        arena_fail(p->arena, ERROR_INVALID, "sizes %s cannot be reshaped to %s",
                   dims_text(p->arena, &x->sizes), dims_text(p->arena, &sizes));
    return ir_add(p, (Node){OP_RESHAPE, x->dtype, sizes, 1, &x});
}

Node *ir_review(Program *p, const Node *view, Node *x) {
    return view->op == OP_RESHAPE ? ir_reshape(p, x, view->sizes)
                                  : ir_view(p, x, view->sizes, *view->with.map);
}

Node *ir_permute(Program *p, Node *x, Order order) {
    Dims sizes = x->sizes;
    Map map = map_identity(p, sizes.rank);
    for (int k = 0; k < sizes.rank; k++)
        sizes.at[k] = x->sizes.at[map.axis[k] = order.at[k]];
    return ir_view(p, x, sizes, map);
}

Node *ir_transpose(Program *p, Node *x, int a, int b) {
    Order order = order_row_major();
    order.at[a] = b;
    order.at[b] = a;
    return ir_permute(p, x, order);
}

Node *ir_expand(Program *p, Node *x, Dims sizes) {
    if (dims_equal(&sizes, &x->sizes))
        return x;
    int added = sizes.rank - x->sizes.rank;
    Map map = {dims_filled(x->sizes.rank, ir_int(p, 0)), dims_filled(sizes.rank, ir_int(p, 0))};
    for (int d = 0; d < x->sizes.rank; d++) {
        if (added < 0 || (x->sizes.at[d] != sizes.at[added + d] && !expr_is(x->sizes.at[d], 1)))
            arena_fail(p->arena, ERROR_INVALID, "sizes %s cannot be expanded to %s",
                       dims_text(p->arena, &x->sizes), dims_text(p->arena, &sizes));
        map.axis[added + d] = d;
        map.step.at[added + d] = ir_int(p, !expr_is(x->sizes.at[d], 1));
    }
    return ir_view(p, x, sizes, map);
}

Node *ir_slice(Program *p, Node *x, int dim, const Expr *start, const Expr *count,
               const Expr *step) {
    Dims sizes = x->sizes;
    Map map = map_identity(p, sizes.rank);
    sizes.at[dim] = count;
    map.start.at[dim] = start;
    map.step.at[dim] = step;
    return ir_view(p, x, sizes, map);
}

Node *ir_flip(Program *p, Node *x, Axes axes) {
    for (int d = 0; d < x->sizes.rank; d++)
        if (axes_have(axes, d) && !expr_is(x->sizes.at[d], 0))
            x = ir_slice(p, x, d, expr_plus(x->sizes.at[d], -1), x->sizes.at[d], ir_int(p, -1));
    return x;
}

Node *ir_squeeze(Program *p, Node *x, Axes axes) {
    Dims sizes = dims_select(&x->sizes, ~axes);
    Map map = {dims_filled(x->sizes.rank, ir_int(p, 0)), dims_filled(sizes.rank, ir_int(p, 1))};
    for (int d = 0, k = 0; d < x->sizes.rank; d++)
        if (!axes_have(axes, d))
            map.axis[k++] = d;
    return ir_view(p, x, sizes, map);
}

Node *ir_unsqueeze(Program *p, Node *x, int dim) {
    Dims sizes = x->sizes;
    dims_insert(&sizes, dim, ir_int(p, 1));
    Map map = {dims_filled(x->sizes.rank, ir_int(p, 0)), dims_filled(sizes.rank, ir_int(p, 1))};
    for (int k = 0; k < sizes.rank; k++)
        map.axis[k] = k - (k > dim);
    return ir_view(p, x, sizes, map);
}

/* The inverse of an injective map that selects everything. */
static Map invert(const Program *p, const Map *map, const Dims *sizes) {
    Map inverse = {dims_filled(sizes->rank, ir_int(p, 0)),
                   dims_filled(map->start.rank, ir_int(p, 0))};
    for (int k = 0; k < sizes->rank; k++) {
        if (expr_is(sizes->at[k], 1))
            continue;
        inverse.axis[map->axis[k]] = k;
        inverse.step.at[map->axis[k]] = ir_int(p, 1);
    }
    return inverse;
}

Node *ir_update(Program *p, Node *x, Node *piece, Map map) {
    if (expr_is(ir_numel(p, piece), 0))
        return x;
    if (!map_is_injective(&map, &piece->sizes))
        arena_fail(p->arena, ERROR_UNSUPPORTED, "it writes through a view that may overlap itself");
    if (ir_numel(p, piece) == ir_numel(p, x))
        return ir_view(p, piece, x->sizes, invert(p, &map, &piece->sizes));
    Attributes with = {.map = intern(p, &map, &piece->sizes)};
    return ir_add(p, (Node){OP_UPDATE, x->dtype, x->sizes, 2, (Node *[]){x, piece}, with});
}

Node *ir_pad(Program *p, Node *x, Dims sizes, Dims start, Number fill) {
    Map map = map_identity(p, sizes.rank);
    map.start = start;
    return ir_update(p, ir_constant(p, x->dtype, sizes, fill), x, map);
}
