#include "daemon/compiler/lower/value.h"

static Dims dims_of(const Program *p, const int64_t *sizes, size_t count) {
    Dims dims = {0};
    for (size_t d = 0; d < count; d++) {
        dims_push(&dims, ir_size_of(p, sizes[d]));
        if (dims.at[d]->max < 0)
            arena_fail(p->arena, ERROR_INVALID, "a size or a stride is negative");
    }
    return dims;
}

Layout layout_of_type(const Program *p, const Type *type) {
    Dims sizes = dims_of(p, type->sizes, type->n_sizes);
    Dims strides = type->n_strides ? dims_of(p, type->strides, type->n_strides)
                                   : dims_dense(&sizes, order_row_major());
    return (Layout){(DType)type->dtype, sizes, strides, ir_size_of(p, type->offset)};
}

Layout layout_row_major(const Program *p, const Node *node) {
    return (Layout){node->dtype, node->sizes, dims_dense(&node->sizes, order_row_major()),
                    ir_int(p, 0)};
}

static Node *contents_of(Program *p, const Value *value) {
    History *history = value->history;
    Node *latest = value->storage->contents;
    if (history->as_of == latest)
        return history->contents;
    history->as_of = latest;
    if (p->gradients.count && dtype_is_float(latest->dtype))
        latest = ir_detach(p, latest);
    if (history->lineage)
        latest = ir_slope(p, latest, history->contents, NULL, NULL);
    return history->contents = latest;
}

static Value *make(Program *p, const Value *of, Node *node, Layout layout) {
    Value value = {of->storage, of->history, node, contents_of(p, of), layout};
    return arena_copy(p->arena, &value, sizeof value);
}

Value *value_fresh(Program *p, Node *node, Layout layout, Lineage *lineage) {
    Value value = {NEW(p->arena, Storage), NEW(p->arena, History)};
    lineage = dtype_is_float(node->dtype) ? lineage : NULL;
    *value.storage = (Storage){node, layout.strides};
    *value.history = (History){node, node, lineage, lineage};
    return make(p, &value, node, layout);
}

Value *value_whole(Program *p, Value *of) {
    Node *all = contents_of(p, of);
    return make(p, of, all, (Layout){all->dtype, all->sizes, of->storage->strides, ir_int(p, 0)});
}

Value *value_detached(Program *p, const Value *of) {
    Value *value = arena_copy(p->arena, of, sizeof *of);
    value->history = NEW(p->arena, History);
    return value;
}

Value *value_view(Program *p, Value *of, Node *node, Layout layout) {
    const Node *source = value_read(p, of);
    for (const Node *link = node; link != source; link = link->operands[0])
        if (ir_class(link) != CLASS_VIEW)
            return NULL;
    return make(p, of, node, layout);
}

Value *value_strided(Program *p, Value *of, Layout layout) {
    const Layout *old = &of->layout;
    Storage *storage = of->storage;
    Node *all = contents_of(p, of);
    if (layout.dtype != all->dtype)
        arena_fail(p->arena, ERROR_UNSUPPORTED, "it views a storage as another dtype");
    if (dims_equal(&layout.sizes, &old->sizes) && layout.offset == old->offset &&
        dims_same_layout(&layout.sizes, &layout.strides, &old->strides))
        return make(p, of, value_read(p, of), layout);

    const Expr *count = ir_numel(p, all);
    const Expr *end =
        expr_add(layout.offset, dims_span(p->algebra, &layout.sizes, &layout.strides));
    if (!dims_are_dense(&all->sizes, &storage->strides) || layout.offset->min < 0 ||
        !expr_proves_le(end, count))
        arena_fail(p->arena, ERROR_UNSUPPORTED, "it views memory that may lie outside its tensor");
    Node *flat =
        ir_reshape(p, ir_permute(p, all, order_of(&all->sizes, &storage->strides)), DIMS(count));
    Map map = {DIMS(layout.offset), layout.strides};
    return make(p, of, ir_view(p, flat, layout.sizes, map), layout);
}

Node *value_read(Program *p, Value *value) {
    Node *root = contents_of(p, value), *node = root;
    if (value->root == root)
        return value->node;
    Nodes chain = {0};
    for (Node *link = value->node; link != value->root; link = link->operands[0])
        PUSH(p->arena, chain, link);
    for (size_t i = chain.count; i-- > 0;)
        node = ir_review(p, chain.at[i], node);
    value->root = root;
    return value->node = node;
}

void value_write(Program *p, Write write) {
    Value *value = write.target;
    Storage *storage = value->storage;
    Node *node = write.node;
    for (int d = 0; d < storage->strides.rank; d++)
        if (expr_is(storage->strides.at[d], 0) && storage->contents->sizes.at[d]->max > 1 &&
            !expr_is(ir_numel(p, storage->contents), 0))
            arena_fail(p->arena, ERROR_UNSUPPORTED, "it writes to a tensor that overlaps itself");
    for (Node *link = value_read(p, value); link != value->root; link = link->operands[0]) {
        Node *source = link->operands[0];
        node = link->op == OP_RESHAPE ? ir_reshape(p, node, source->sizes)
                                      : ir_update(p, source, node, *link->with.map);
    }
    storage->contents = node;
    if (write.recorded) {
        value->history->contents = value->history->as_of = node;
        value->history->lineage = dtype_is_float(node->dtype) ? write.lineage : NULL;
    }
}
