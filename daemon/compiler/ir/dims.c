#include "daemon/compiler/ir/dims.h"

Dims dims_filled(int rank, const Expr *value) {
    Dims dims = {0};
    while (dims.rank < rank)
        dims_push(&dims, value);
    return dims;
}

void dims_insert(Dims *dims, int dim, const Expr *value) {
    if (dims->rank == MAX_DIMS)
        arena_fail(value->algebra->arena, ERROR_UNSUPPORTED, "over %d dimensions", MAX_DIMS);
    for (int d = dims->rank++; d > dim; d--)
        dims->at[d] = dims->at[d - 1];
    dims->at[dim] = value;
}

void dims_push(Dims *dims, const Expr *value) {
    dims_insert(dims, dims->rank, value);
}

Dims dims_select(const Dims *dims, Axes axes) {
    Dims selected = {0};
    for (int d = 0; d < dims->rank; d++)
        if (axes_have(axes, d))
            dims_push(&selected, dims->at[d]);
    return selected;
}

Dims dims_range(const Dims *dims, int first, int end) {
    return dims_select(dims, axes_all(end) & ~axes_all(first));
}

Dims dims_join(const Dims *a, const Dims *b) {
    Dims joined = *a;
    for (int d = 0; d < b->rank; d++)
        dims_push(&joined, b->at[d]);
    return joined;
}

bool dims_equal(const Dims *a, const Dims *b) {
    bool equal = a->rank == b->rank;
    for (int d = 0; equal && d < a->rank; d++)
        equal = a->at[d] == b->at[d];
    return equal;
}

const Expr *dims_product(Algebra *algebra, const Dims *sizes) {
    const Expr *product = expr_int(algebra, 1);
    for (int d = 0; d < sizes->rank; d++)
        product = expr_mul(product, sizes->at[d]);
    return product;
}

char *dims_text(Arena *arena, const Dims *dims) {
    Text text = text_new(arena);
    text_put(&text, "[");
    for (int d = 0; d < dims->rank; d++) {
        text_separate(&text, (size_t)d);
        text_put(&text, expr_text(dims->at[d]));
    }
    text_put(&text, "]");
    return text.data;
}

Order order_row_major(void) {
    Order order;
    for (int d = 0; d < MAX_DIMS; d++)
        order.at[d] = d;
    return order;
}

Order order_of(const Dims *sizes, const Dims *strides) {
    Order order = order_row_major();
    int64_t hints[MAX_DIMS];
    for (int d = 0; d < sizes->rank; d++)
        hints[d] = expr_is(sizes->at[d], 1) ? 0 : expr_hint(strides->at[d]);
    for (int i = 0; i < sizes->rank; i++) {
        for (int j = i + 1; hints[order.at[i]] && j < sizes->rank; j++) {
            int outer = order.at[i], inner = order.at[j];
            if (hints[inner] && hints[inner] > hints[outer]) {
                order.at[i] = inner;
                order.at[j] = outer;
            }
        }
    }
    return order;
}

Dims dims_dense(const Dims *sizes, Order order) {
    Dims strides = {.rank = sizes->rank};
    const Expr *stride = sizes->rank ? expr_int(sizes->at[0]->algebra, 1) : NULL;
    for (int i = sizes->rank - 1; i >= 0; i--) {
        strides.at[order.at[i]] = stride;
        stride = expr_mul(stride, sizes->at[order.at[i]]);
    }
    return strides;
}

bool dims_same_layout(const Dims *sizes, const Dims *a, const Dims *b) {
    for (int d = 0; d < sizes->rank; d++)
        if (a->at[d] != b->at[d] && !expr_is(sizes->at[d], 1))
            return false;
    return true;
}

bool dims_are_dense(const Dims *sizes, const Dims *strides) {
    Dims dense = dims_dense(sizes, order_of(sizes, strides));
    return dims_same_layout(sizes, strides, &dense);
}

const Expr *dims_span(Algebra *algebra, const Dims *sizes, const Dims *strides) {
    const Expr *count = dims_product(algebra, sizes), *span = expr_int(algebra, 1);
    if (expr_is(count, 0) || dims_are_dense(sizes, strides))
        return count;
    for (int d = 0; d < sizes->rank; d++)
        span = expr_add(span, expr_mul(expr_plus(sizes->at[d], -1), strides->at[d]));
    return expr_mul(span, expr_min(count, expr_int(algebra, 1)));
}

const Expr *index_flatten(Algebra *algebra, const Dims *index, const Dims *strides) {
    const Expr *flat = expr_int(algebra, 0);
    for (int d = 0; d < index->rank; d++)
        flat = expr_add(flat, expr_mul(index->at[d], strides->at[d]));
    return expr_rejoin(flat);
}

void index_split(Dims *index, const Expr *flat, const Dims *sizes, Order order, Axes axes) {
    const Expr *zero = expr_int(flat->algebra, 0);
    int outermost = -1;
    index->rank = sizes->rank;
    for (int i = sizes->rank - 1; i >= 0; i--) {
        int d = order.at[i];
        if (!axes_have(axes, d))
            continue;
        index->at[d] = zero;
        if (expr_is(sizes->at[d], 1))
            continue;
        /* A dimension takes its remainder only once another turns up outside it. */
        if (outermost >= 0) {
            index->at[outermost] = expr_mod(flat, sizes->at[outermost]);
            flat = expr_div(flat, sizes->at[outermost]);
        }
        index->at[outermost = d] = flat;
    }
}

/* Each run of dimensions with the same product on both sides is converted alone. So an index that
 * is out of range, under a mask, does not tangle with the others. */
Dims index_reshape(Algebra *algebra, const Dims *index, const Dims *sizes, const Dims *source) {
    Dims at = dims_filled(source->rank, expr_int(algebra, 0));
    const Expr *flat = expr_int(algebra, 0), *covered = expr_int(algebra, 1), *run = covered;
    Axes axes = 0;
    for (int k = sizes->rank, d = source->rank; k || d;) {
        if (k && (!d || expr_proves_le(covered, run))) {
            k--;
            flat = expr_add(flat, expr_mul(index->at[k], covered));
            covered = expr_mul(covered, sizes->at[k]);
        } else {
            axes |= 1u << --d;
            run = expr_mul(run, source->at[d]);
        }
        if ((covered == run && axes) || (!k && !d)) {
            index_split(&at, expr_rejoin(flat), source, order_row_major(), axes);
            flat = expr_int(algebra, 0);
            covered = run = expr_int(algebra, 1);
            axes = 0;
        }
    }
    return at;
}
