#include "daemon/compiler/lower/value.h"

static Dims dims_of(const Ir *ir, const int64_t *sizes, size_t count) {
    Dims dims = {0};
    for (size_t d = 0; d < count; d++) {
        dims_push(&dims, ir_size_of(ir, sizes[d]));
        if (dims.at[d]->max < 0)
            arena_fail(ir->arena, ERROR_INVALID, "a size or a stride is negative");
    }
    return dims;
}

Layout layout_of_type(const Ir *ir, const Type *type) {
    Dims sizes = dims_of(ir, type->sizes, type->n_sizes);
    Dims strides = type->n_strides ? dims_of(ir, type->strides, type->n_strides)
                                   : dims_dense(&sizes, order_row_major());
    return (Layout){(DType)type->dtype, sizes, strides, ir_size_of(ir, type->offset)};
}

Layout layout_row_major(const Ir *ir, const Node *node) {
    return (Layout){node->dtype, node->sizes, dims_dense(&node->sizes, order_row_major()),
                    ir_int(ir, 0)};
}

static Node *contents_of(Ir *ir, const Value *value) {
    History *history = value->history;
    Node *latest = value->storage->contents;
    if (history->as_of == latest)
        return history->contents;
    history->as_of = latest;
    if (ir->gradients.count && dtype_is_float(latest->dtype))
        latest = ir_detach(ir, latest);
    if (history->lineage)
        latest = ir_slope(ir, latest, history->contents, NULL, NULL);
    return history->contents = latest;
}

static Value *make(Ir *ir, const Value *of, Node *node, Layout layout) {
    Value value = {of->storage, of->history, node, contents_of(ir, of), layout};
    return arena_copy(ir->arena, &value, sizeof value);
}

Value *value_fresh(Ir *ir, Node *node, Layout layout, Lineage *lineage) {
    Value value = {NEW(ir->arena, Storage), NEW(ir->arena, History)};
    lineage = dtype_is_float(node->dtype) ? lineage : NULL;
    *value.storage = (Storage){node, layout.strides, ir->call};
    *value.history = (History){node, node, lineage, lineage};
    return make(ir, &value, node, layout);
}

Value *value_whole(Ir *ir, Value *of) {
    Node *all = contents_of(ir, of);
    return make(ir, of, all, (Layout){all->dtype, all->sizes, of->storage->strides, ir_int(ir, 0)});
}

Value *value_detached(Ir *ir, const Value *of) {
    Value *value = arena_copy(ir->arena, of, sizeof *of);
    value->history = NEW(ir->arena, History);
    return value;
}

Value *value_view(Ir *ir, Value *of, Node *node, Layout layout) {
    const Node *source = value_read(ir, of);
    for (const Node *link = node; link != source; link = link->operands[0])
        if (ir_class(link) != CLASS_VIEW)
            return NULL;
    return make(ir, of, node, layout);
}

/* Whether `to` has the dimensions of `from`, in that order. */
static bool find_order(const Layout *from, const Layout *to, Order *order) {
    Axes taken = 0;
    bool fits = from->sizes.rank == to->sizes.rank && from->offset == to->offset;
    for (int k = 0; fits && k < to->sizes.rank; k++) {
        int d = 0;
        while (d < from->sizes.rank && (taken >> d & 1 || from->sizes.at[d] != to->sizes.at[k] ||
                                        from->strides.at[d] != to->strides.at[k]))
            d++;
        fits = d < from->sizes.rank;
        taken |= 1u << d;
        order->at[k] = d;
    }
    return fits;
}

/* PyTorch works strides out as if no size were 0. */
static bool is_dense_unless_empty(const Ir *ir, Dims sizes, const Dims *strides) {
    if (dims_are_dense(&sizes, strides))
        return true;
    for (int d = 0; d < sizes.rank; d++)
        sizes.at[d] = expr_max(ir_int(ir, 1), sizes.at[d]);
    return dims_are_dense(&sizes, strides);
}

Value *value_strided(Ir *ir, Value *of, Layout layout) {
    const Layout *old = &of->layout;
    Storage *storage = of->storage;
    Node *all = contents_of(ir, of);
    if (layout.dtype != all->dtype)
        arena_fail(ir->arena, ERROR_UNSUPPORTED, "it views a storage as another dtype");
    if (dims_equal(&layout.sizes, &old->sizes) && layout.offset == old->offset &&
        dims_same_layout(&layout.sizes, &layout.strides, &old->strides))
        return make(ir, of, value_read(ir, of), layout);
    Order order = {0};
    if (find_order(old, &layout, &order))
        return make(ir, of, ir_permute(ir, value_read(ir, of), order), layout);

    const Expr *count = ir_numel(ir, all);
    if (expr_is(count, 0) && expr_is(dims_product(ir->algebra, &layout.sizes), 0))
        return make(ir, of, ir_reshape(ir, all, layout.sizes), layout);
    const Expr *end =
        expr_add(layout.offset, dims_span(ir->algebra, &layout.sizes, &layout.strides));
    /* PyTorch's guards say more of symbolic sizes than their ranges do. */
    bool is_vouched = ir->session->options->hosted && (end->uses || count->uses) &&
                      layout.offset->max >= 0 && !expr_proves_lt(count, end);
    if (!is_dense_unless_empty(ir, all->sizes, &storage->strides) ||
        !(is_vouched || (layout.offset->min >= 0 && expr_proves_le(end, count))))
        arena_fail(ir->arena, ERROR_UNSUPPORTED, "it views memory that may lie outside its tensor");
    Node *flat =
        ir_reshape(ir, ir_permute(ir, all, order_of(&all->sizes, &storage->strides)), DIMS(count));
    Map map = {DIMS(layout.offset), layout.strides};
    return make(ir, of, ir_view(ir, flat, layout.sizes, map), layout);
}

/* The value's chain of views, of another node. */
static Node *replay(Ir *ir, const Value *value, Node *node) {
    Nodes chain = {0};
    for (Node *link = value->node; link != value->root; link = link->operands[0])
        PUSH(ir->arena, chain, link);
    for (size_t i = chain.count; i-- > 0;)
        node = ir_review(ir, chain.at[i], node);
    return node;
}

Node *value_read(Ir *ir, Value *value) {
    Node *root = contents_of(ir, value);
    if (value->root != root)
        value->node = replay(ir, value, root);
    value->root = root;
    return value->node;
}

static bool is_invertible(const Value *value) {
    for (const Node *link = value->node; link != value->root; link = link->operands[0])
        if (link->op == OP_VIEW && !map_is_injective(link->with.map, &link->sizes))
            return false;
    return true;
}

/* The storage's new contents, by undoing each view in turn. */
static Node *write_by_inverse(Ir *ir, const Value *value, Node *node) {
    for (Node *link = value->node; link != value->root; link = link->operands[0]) {
        Node *source = link->operands[0];
        node = link->op == OP_RESHAPE ? ir_reshape(ir, node, source->sizes)
                                      : ir_update(ir, source, node, *link->with.map);
    }
    return node;
}

static bool is_broadcast(const Node *node, int dim) {
    return expr_is(node->location.strides.at[dim], 0) && node->sizes.at[dim]->max > 1;
}

/* Likewise through windows or broadcasts: the same views of the positions say where to write. */
static Node *write_by_position(Ir *ir, const Value *value, Node *node) {
    bool is_uniform = node->location.base && ir_class(node->location.base) == CLASS_SOURCE;
    for (int d = 0; d < node->sizes.rank && !is_uniform; d++)
        if (is_broadcast(value->node, d) && !is_broadcast(node, d))
            arena_fail(ir->arena, ERROR_UNSUPPORTED,
                       "it writes through a view that overlaps itself");
    Dims sizes = value->root->sizes, flat = DIMS(ir_numel(ir, value->root));
    Node *positions = replay(ir, value, ir_reshape(ir, ir_iota(ir, flat, 0), sizes));
    node = ir_scatter(ir, OP_COPY, ir_reshape(ir, value->root, flat), node, &positions);
    return ir_reshape(ir, node, sizes);
}

void value_write(Ir *ir, Write write) {
    Value *value = write.target;
    Storage *storage = value->storage;
    if (ir->open.count && (storage->input || storage->call < ir->open.at[0]->with.backward->call))
        arena_fail(ir->arena, ERROR_UNSUPPORTED, "a backward writes to a tensor of forward");
    for (int d = 0; d < storage->strides.rank; d++)
        if (expr_is(storage->strides.at[d], 0) && storage->contents->sizes.at[d]->max > 1 &&
            !expr_is(ir_numel(ir, storage->contents), 0))
            arena_fail(ir->arena, ERROR_UNSUPPORTED, "it writes to a tensor that overlaps itself");
    value_read(ir, value);
    Node *node = is_invertible(value) ? write_by_inverse(ir, value, write.node)
                                      : write_by_position(ir, value, write.node);
    storage->contents = node;
    if (write.recorded) {
        value->history->contents = value->history->as_of = node;
        value->history->lineage = dtype_is_float(node->dtype) ? write.lineage : NULL;
    }
}
