/* Which squares of the scores a mask hides, and which it leaves alone. Layers that share a mask
 * make the same nodes here, so they share this work too. */
#include <math.h>

#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/ir/formula.h"

enum { QUERIES = 2, KEYS = 3, MOST_VISITS = 1000 };

typedef struct {
    Ir *ir;
} Maker;

static Dims count_squares(Dims sizes) {
    for (int d = QUERIES; d <= KEYS; d++)
        sizes.at[d] = expr_ceil_div(sizes.at[d], expr_int(sizes.at[d]->algebra, FLASH_SPAN));
    return sizes;
}

void flash_see_all(Ir *ir, Flash *flash) {
    flash->partial = flash->seen;
    flash->kinds = ir_constant(ir, I32, count_squares(flash->seen->sizes), (Number){KIND_SEEN});
}

/* The dimensions along which it may vary. */
static Axes find_varying(const Node *x, int *budget) {
    OpClass class = ir_class(x);
    Axes axes = 0;
    if (class == CLASS_SOURCE)
        return x->op == OP_IOTA ? 1u << x->with.position : 0;
    if ((*budget)-- <= 0)
        return axes_all(x->sizes.rank);
    if (x->op == OP_VIEW) {
        Axes source = find_varying(x->operands[0], budget);
        for (int k = 0; k < x->sizes.rank; k++)
            axes |= (Axes)(!expr_is(x->with.map->step.at[k], 0) &&
                           axes_have(source, x->with.map->axis[k]))
                    << k;
    } else if (class == CLASS_MARK || x->op == OP_COPY) {
        axes = find_varying(x->operands[0], budget);
    } else if (class == CLASS_POINTWISE || x->op == OP_GATHER) {
        for (int i = x->op == OP_GATHER; i < x->count; i++)
            axes |= find_varying(x->operands[i], budget);
    } else {
        for (int d = 0; d < x->sizes.rank; d++)
            axes |= (Axes)(class != CLASS_MEMORY || !expr_is(x->strides.at[d], 0)) << d;
    }
    return axes;
}

static Node *without_repeats(Ir *ir, Node *x) {
    Axes varying = find_varying(x, &(int){MOST_VISITS});
    for (int d = 0; d < x->sizes.rank; d++)
        if (!axes_have(varying, d))
            x = ir_slice(ir, x, d, ir_int(ir, 0), ir_int(ir, 1), ir_int(ir, 1));
    return x;
}

/* Reduces each square's span of that dimension. The last span repeats the last element. */
static Node *reduce_spans(const Maker *m, Op combiner, Node *x, int dim) {
    Ir *ir = m->ir;
    if (expr_is(x->sizes.at[dim], 1))
        return x;
    Dims cut = x->sizes, whole = x->sizes;
    cut.at[dim] = count_squares(x->sizes).at[dim];
    whole.at[dim] = expr_times(cut.at[dim], FLASH_SPAN);
    dims_insert(&cut, dim + 1, ir_int(ir, FLASH_SPAN));
    if (!dims_equal(&whole, &x->sizes)) {
        Node *indices[4];
        for (int d = 0; d < 4; d++)
            indices[d] = ir_iota(ir, whole, d);
        indices[dim] = op2(m, OP_MIN, indices[dim], ir_size(ir, expr_plus(x->sizes.at[dim], -1)));
        x = ir_gather(ir, x, whole, indices);
    }
    return ir_squeeze(ir, ir_reduce(ir, combiner, ir_reshape(ir, x, cut), 2u << dim), 2u << dim);
}

static Node *summarize(const Maker *m, Node *bias) {
    Dims squares = count_squares(bias->sizes);
    bias = ir_detach(m->ir, without_repeats(m->ir, bias));
    Node *most = reduce_spans(m, OP_MAX, bias, KEYS);
    Node *is_biased = opk(m, OP_NE, reduce_spans(m, OP_MAX, op1(m, OP_ABS, bias), KEYS), 0);
    Node *has_key = kop(m, OP_LT, FLASH_FAINT / 2, ir_reduce(m->ir, OP_MAX, most, 1u << KEYS));
    Node *is_hidden = op2(m, OP_OR, opk(m, OP_EQ, most, -INFINITY),
                          op2(m, OP_AND, opk(m, OP_LE, most, FLASH_FAINT), has_key));
    Node *partial = ir_constant(m->ir, I32, (Dims){0}, (Number){KIND_PARTIAL});
    Node *of_rows = where(m, is_hidden, like(m, partial, KIND_HIDDEN),
                          where(m, is_biased, partial, like(m, partial, KIND_SEEN)));
    Node *low = reduce_spans(m, OP_MIN, of_rows, QUERIES),
         *high = reduce_spans(m, OP_MAX, of_rows, QUERIES);
    return ir_expand(m->ir, where(m, op2(m, OP_EQ, low, high), low, partial), squares);
}

/* Whether the key comes no later than the query. */
static Node *is_not_later(const Maker *m, Dims sizes) {
    return op2(m, OP_LE, ir_iota(m->ir, sizes, KEYS), ir_iota(m->ir, sizes, QUERIES));
}

void flash_mask_plainly(Ir *ir, Flash *flash, Node *bias, bool is_causal) {
    const Maker *m = &(Maker){ir};
    Node *score = flash->seen = flash_score(ir, flash), *hidden = like(m, score, -INFINITY);
    flash_see_all(ir, flash);
    if (bias) {
        bias = ir_expand(ir, cast(m, bias, F32), score->sizes);
        bias = is_causal ? where(m, is_not_later(m, score->sizes), bias, hidden) : bias;
        flash->partial = op2(m, OP_ADD, score, bias);
        flash->kinds = summarize(m, bias);
    } else if (is_causal) {
        Node *all = flash->kinds;
        Node *is_below =
            op2(m, OP_LT, ir_iota(ir, all->sizes, KEYS), ir_iota(ir, all->sizes, QUERIES));
        flash->partial = where(m, is_not_later(m, score->sizes), score, hidden);
        flash->kinds = where(m, is_below, all,
                             where(m, is_not_later(m, all->sizes), like(m, all, KIND_PARTIAL),
                                   like(m, all, KIND_HIDDEN)));
    }
}

void flash_split_off_mask(Ir *ir, Flash *flash) {
    const Maker *m = &(Maker){ir};
    Node *whole = flash->seen, *const *of = whole->operands;
    flash_see_all(ir, flash);
    if (whole->op == OP_ADD && of[0]->is_virtual != of[1]->is_virtual) {
        flash->seen = of[of[1]->is_virtual];
        flash->kinds = summarize(m, of[of[0]->is_virtual]);
    } else if (whole->op == OP_WHERE && !of[0]->is_virtual &&
               of[1]->is_virtual != of[2]->is_virtual) {
        /* Any value in a score's place counts as a bias, even 0. */
        Node *fill = of[1 + of[1]->is_virtual], *none = like(m, fill, 0);
        Node *bias = where(m, opk(m, OP_EQ, fill, 0), like(m, fill, 1), fill);
        flash->seen = of[1 + of[2]->is_virtual];
        flash->kinds = summarize(m, of[1]->is_virtual ? where(m, of[0], none, bias)
                                                      : where(m, of[0], bias, none));
    }
}

/* For each element of a tensor of those sizes, which stands for `span` scores each way. */
static Node *look_up(const Maker *m, Dims sizes, Blocks blocks, int64_t span) {
    Node *indices[4];
    for (int d = 0; d < 4; d++) {
        const Expr *count = blocks.kinds->sizes.at[d];
        int64_t side = d == QUERIES ? blocks.queries : blocks.keys;
        Node *place = ir_iota(m->ir, sizes, d);
        indices[d] = expr_is(count, 1)              ? like(m, place, 0)
                     : d >= QUERIES && side == span ? place
                     : d >= QUERIES         ? opk(m, OP_DIV, place, (double)side / (double)span)
                     : count == sizes.at[d] ? place
                                            : op2(m, OP_FMOD, place, ir_size(m->ir, count));
    }
    return ir_gather(m->ir, blocks.kinds, sizes, indices);
}

Node *flash_kind_of_scores(Ir *ir, Dims sizes, Node *kinds) {
    return look_up(&(Maker){ir}, sizes, (Blocks){kinds, FLASH_SPAN, FLASH_SPAN}, 1);
}

Node *flash_seen_by_blocks(Ir *ir, Dims sizes, Blocks blocks, Node *mask) {
    const Maker *m = &(Maker){ir};
    Node *kind = look_up(m, sizes, blocks, 1);
    return where(m, opk(m, OP_EQ, kind, KIND_PARTIAL), mask, opk(m, OP_EQ, kind, KIND_SEEN));
}

void flash_mask_by_blocks(Ir *ir, Flash *flash, Blocks blocks, Node *mask) {
    const Maker *m = &(Maker){ir};
    Node *seen = flash->seen, *hidden = like(m, seen, -INFINITY);
    if (blocks.queries % FLASH_SPAN || blocks.keys % FLASH_SPAN) {
        mask = flash_seen_by_blocks(ir, seen->sizes, blocks, mask);
        flash->kinds = summarize(m, where(m, mask, like(m, seen, 0), hidden));
    } else {
        flash->kinds = look_up(m, count_squares(seen->sizes), blocks, FLASH_SPAN);
        flash->flags |= FLASH_LISTED;
    }
    flash->partial = where(m, mask, seen, hidden);
}
