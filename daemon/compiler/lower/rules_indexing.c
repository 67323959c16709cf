/* Ops that pick, join and rearrange elements. An index from a tensor is always checked. */
#include "daemon/compiler/lower/rule.h"

/* A kernel chooses among at most this many pieces of a concatenation. */
enum { MAX_PIECES = 16 };

static Node *checked(Site *s, Node *index, const Expr *size, bool wraps) {
    if (index->dtype != I64 && index->dtype != I32)
        UNSUPPORTED(s, "an index is of %s", dtype_info(index->dtype)->name);
    index = cast(s, index, I64);
    if (wraps)
        index =
            where(s, opk(s, OP_LT, index, 0), op2(s, OP_ADD, index, ir_size(s->p, size)), index);
    return ir_check(s->p, index, size);
}

/* x[..., indices, ...]: indices[d] is NULL where dimension d is kept. The indices' common sizes
 * take their place if they are neighbours, and otherwise come first. */
static Node *take(Site *s, Node *x, Node *const *indices, bool wraps) {
    Dims common = {0};
    Axes indexed = 0;
    for (int d = 0; d < x->sizes.rank; d++) {
        if (indices[d])
            common = ir_broadcast_sizes(s->p, &common, &indices[d]->sizes);
        indexed |= (Axes)(indices[d] != NULL) << d;
    }
    if (!indexed)
        INVALID(s, "it needs an index");
    Axes run = indexed >> __builtin_ctz(indexed);
    int before = run & (run + 1) ? 0 : __builtin_ctz(indexed);
    Dims sizes = dims_select(&x->sizes, ~indexed);
    int after = sizes.rank - before;
    for (int k = 0; k < common.rank; k++)
        dims_insert(&sizes, before + k, common.at[k]);

    Node *all[MAX_DIMS];
    for (int d = 0, kept = 0; d < x->sizes.rank; d++) {
        if (indices[d]) {
            all[d] = checked(s, indices[d], x->sizes.at[d], wraps);
            for (int k = 0; k < after; k++)
                all[d] = ir_unsqueeze(s->p, all[d], all[d]->sizes.rank);
        } else {
            all[d] = ir_iota(s->p, sizes, kept < before ? kept : kept + common.rank);
            kept++;
        }
    }
    return ir_gather(s->p, x, sizes, all);
}

static Node *embedding(Site *s) {
    Node *table = arg_tensor(s, 0);
    if (table->sizes.rank != 2)
        INVALID(s, "the table must have two dimensions");
    Node *index = arg_tensor(s, 1), *rows = take(s, table, (Node *[MAX_DIMS]){index}, false);
    if (s->lineage && (arg_bool(s, 3, false) || arg_bool(s, 4, false)))
        UNSUPPORTED(s, "its gradient is sparse, or scaled by frequency");
    const Expr *padding = arg_size(s, 2, ir_int(s->p, -1));
    if (expr_is(padding, -1))
        return rows;
    Node *learns = op2(s, OP_NE, cast(s, index, I64), ir_size(s->p, padding));
    return site_slope(s, rows, rows, NULL, ir_unsqueeze(s->p, learns, index->sizes.rank));
}

static Node *index_select(Site *s) {
    Node *x = arg_tensor(s, 0), *index = arg_tensor(s, 2), *indices[MAX_DIMS] = {0};
    if (index->sizes.rank > 1)
        INVALID(s, "the index must be a vector");
    indices[arg_dim(s, 1, x->sizes.rank, 0)] = ir_reshape(s->p, index, DIMS(ir_numel(s->p, index)));
    return take(s, x, indices, false);
}

static Node *advanced_index(Site *s) {
    Node *x = arg_tensor(s, 0), *indices[MAX_DIMS] = {0};
    Nodes given = arg_tensors(s, 1, true);
    if (given.count > (size_t)x->sizes.rank)
        INVALID(s, "%zu indices are too many for rank %d", given.count, x->sizes.rank);
    EACH (index, given)
        indices[index_at] = index;
    return take(s, x, indices, true);
}

static Node *gather(Site *s) {
    Node *x = arg_tensor(s, 0), *index = arg_tensor(s, 2), *indices[MAX_DIMS];
    int dim = arg_dim(s, 1, x->sizes.rank, 0);
    if (s->lineage && arg_bool(s, 3, false))
        UNSUPPORTED(s, "its gradient is sparse");
    if (index->sizes.rank != x->sizes.rank || !x->sizes.rank)
        INVALID(s, "the index must have the input's rank, which must not be 0");
    for (int d = 0; d < x->sizes.rank; d++) {
        if (d != dim && !expr_proves_le(index->sizes.at[d], x->sizes.at[d]))
            INVALID(s, "the index is larger than the input in dimension %d", d);
        indices[d] =
            d == dim ? checked(s, index, x->sizes.at[d], false) : ir_iota(s->p, index->sizes, d);
    }
    return ir_gather(s->p, x, index->sizes, indices);
}

static Node *join(Site *s, Node **pieces, size_t count, int dim) {
    Program *p = s->p;
    if (count > MAX_PIECES) {
        size_t each = (count + MAX_PIECES - 1) / MAX_PIECES, parts = 0;
        Node *joined[MAX_PIECES];
        for (size_t i = 0; i < count; i += each)
            joined[parts++] = join(s, pieces + i, count - i < each ? count - i : each, dim);
        return join(s, joined, parts, dim);
    }
    Dims sizes = pieces[0]->sizes;
    for (size_t i = 1; i < count; i++)
        sizes.at[dim] = expr_add(sizes.at[dim], pieces[i]->sizes.at[dim]);
    Node *whole = ir_constant(p, pieces[0]->dtype, sizes, (Number){0});
    Map map = map_identity(p, sizes.rank);
    for (size_t i = 0; i < count; i++) {
        whole = ir_update(p, whole, pieces[i], map);
        map.start.at[dim] = expr_add(map.start.at[dim], pieces[i]->sizes.at[dim]);
    }
    return whole;
}

enum { NEW_DIMENSION = 1 };

static Node *concatenate(Site *s) {
    Nodes given = arg_tensors(s, 0, false), pieces = {0};
    bool stacks = s->rule->variant == NEW_DIMENSION;
    DType dtype = NO_DTYPE;
    EACH (piece, given)
        dtype = dtype_promote(dtype, piece->dtype);
    /* For old programs' sake, an empty vector may be joined to anything. */
    EACH (piece, given)
        if (stacks || piece->sizes.rank != 1 || !expr_is(piece->sizes.at[0], 0))
            PUSH(s->p->arena, pieces, cast(s, piece, dtype));
    if (!pieces.count)
        return cast(s, given.at[0], dtype);

    Dims first = pieces.at[0]->sizes;
    int dim = arg_dim(s, 1, first.rank + stacks, 0);
    Axes equal = stacks ? ~0u : ~(1u << dim);
    EACH (piece, pieces) {
        Dims a = dims_select(&piece->sizes, equal), b = dims_select(&first, equal);
        if (piece->sizes.rank != first.rank || !(first.rank + stacks) || !dims_equal(&a, &b))
            INVALID(s, "sizes %s and %s cannot be joined", dims_text(s->p->arena, &first),
                    dims_text(s->p->arena, &piece->sizes));
        pieces.at[piece_at] = stacks ? ir_unsqueeze(s->p, piece, dim) : piece;
    }
    return join(s, pieces.at, pieces.count, dim);
}

static Node *constant_pad(Site *s) {
    Program *p = s->p;
    Node *x = arg_tensor(s, 0);
    Dims pads = arg_sizes(s, 1), sizes = x->sizes, start = dims_filled(sizes.rank, ir_int(p, 0));
    if (pads.rank % 2 || pads.rank > 2 * sizes.rank)
        INVALID(s, "it needs two amounts for each padded dimension");
    for (int i = 0; i < pads.rank; i += 2) {
        int d = sizes.rank - 1 - i / 2;
        const Expr *zero = ir_int(p, 0), *low = pads.at[i], *high = pads.at[i + 1];
        const Expr *kept =
            expr_add(sizes.at[d], expr_add(expr_min(low, zero), expr_min(high, zero)));
        if (!expr_proves_le(zero, kept))
            INVALID(s, "it cuts off more than there is");
        x = ir_slice(p, x, d, expr_times(expr_min(low, zero), -1), kept, ir_int(p, 1));
        start.at[d] = expr_max(low, zero);
        sizes.at[d] = expr_add(sizes.at[d], expr_add(low, high));
    }
    Node *fill = arg_is_none(s, 2) ? like(s, x, 0) : arg_as(s, 2, x->dtype);
    Map map = map_identity(p, sizes.rank);
    map.start = start;
    fill = fill->op == OP_CONSTANT ? ir_constant(p, x->dtype, sizes, fill->with.constant)
                                   : ir_expand(p, fill, sizes);
    return ir_update(p, fill, x, map);
}

static Node *flip(Site *s) {
    Node *x = arg_tensor(s, 0);
    return ir_flip(s->p, x, arg_sizes(s, 1).rank ? arg_axes(s, 1, x->sizes.rank) : 0);
}

static Node *repeat(Site *s) {
    Node *x = arg_tensor(s, 0);
    Dims times = arg_sizes(s, 1);
    if (times.rank < x->sizes.rank)
        INVALID(s, "it needs a count for each dimension");
    while (x->sizes.rank < times.rank)
        x = ir_unsqueeze(s->p, x, 0);
    for (int d = 0; d < times.rank; d++) {
        Dims spread = x->sizes, joined = x->sizes;
        if (times.at[d]->min < 0)
            INVALID(s, "count %d may be negative", d);
        dims_insert(&spread, d, times.at[d]);
        joined.at[d] = expr_mul(joined.at[d], times.at[d]);
        x = ir_reshape(s->p, ir_expand(s->p, ir_unsqueeze(s->p, x, d), spread), joined);
    }
    return x;
}

enum { UPPER = 1 };

static Node *triangle(Site *s) {
    Node *x = arg_tensor(s, 0);
    int rank = x->sizes.rank;
    if (rank < 2)
        INVALID(s, "the input must have two dimensions or more");
    Node *diagonal =
        op2(s, OP_SUB, ir_iota(s->p, x->sizes, rank - 1), ir_iota(s->p, x->sizes, rank - 2));
    Node *edge = ir_size(s->p, arg_size(s, 1, ir_int(s->p, 0)));
    Node *kept =
        s->rule->variant == UPPER ? op2(s, OP_LE, edge, diagonal) : op2(s, OP_LE, diagonal, edge);
    return where(s, kept, x, like(s, x, 0));
}

const Rule indexing_rules[] = {
    {"embedding", 5, embedding},
    {"index_select", 3, index_select},
    {"index.Tensor _unsafe_index.Tensor", 2, advanced_index},
    {"gather", 4, gather},
    {"cat", 2, concatenate},
    {"stack", 2, concatenate, .variant = NEW_DIMENSION},
    {"constant_pad_nd", 3, constant_pad},
    {"flip", 2, flip},
    {"repeat", 2, repeat},
    {"tril", 2, triangle},
    {"triu", 2, triangle, .variant = UPPER},
    {0},
};
