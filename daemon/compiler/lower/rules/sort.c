/* Sorting and choosing the greatest. Both are stable, and NaN is greater than all else.
 *
 * A *key* has 32 bits of an element's order above the element's position, so no two in a row are
 * equal. Rows that are too long for one kernel are sorted in runs, which a bitonic network merges.
 */
#include "daemon/compiler/ir/known.h"
#include "daemon/compiler/lower/permutation.h"
#include "daemon/compiler/lower/rule.h"

enum {
    FEW_CHOSEN = LONGEST_SORT / 4,
    /* The network's work grows faster than that of PyTorch's radix sort, and keys take memory. */
    LONGEST_MERGE = 1 << 18,
    MOST_KEYS = 1 << 24,
};

static Node *in_rows_of(CallSite *s, Node *x, int64_t length) {
    return ir_reshape(s->ir, x, DIMS(expr_over(ir_numel(s->ir, x), length), ir_int(s->ir, length)));
}

static int64_t length_of(const Node *rows) {
    return rows->sizes.at[1]->min;
}

static Node *first_of(CallSite *s, Node *rows, int64_t count) {
    return ir_slice(s->ir, rows, 1, ir_int(s->ir, 0), ir_int(s->ir, count), ir_int(s->ir, 1));
}

static Node *padded(CallSite *s, Node *keys, int64_t length) {
    return ir_pad(s->ir, keys, DIMS(keys->sizes.at[0], ir_int(s->ir, length)),
                  dims_filled(2, ir_int(s->ir, 0)), op_identity(OP_MIN, I64));
}

/* Of each two neighbouring runs, the first gets the lesser key of every pair. */
static Node *exchanged(CallSite *s, Node *keys, int64_t run, bool mirrored) {
    Dims sizes = in_rows_of(s, keys, 2 * run)->sizes;
    keys = ir_reshape(s->ir, keys, DIMS(sizes.at[0], ir_int(s->ir, 2), ir_int(s->ir, run)));
    Node *other = ir_flip(s->ir, keys, 1u << 1 | (Axes)mirrored << 2);
    Node *is_first = opk(s, OP_EQ, ir_iota(s->ir, keys->sizes, 1), 0);
    return where(s, op2(s, OP_EQ, op2(s, OP_LT, other, keys), is_first), other, keys);
}

static Node *sorted(CallSite *s, Node *keys) {
    int64_t length = 1;
    while (length < length_of(keys))
        length *= 2;
    if (length > LONGEST_MERGE)
        UNSUPPORTED(s, "its rows are too long");
    int64_t run = length < LONGEST_SORT ? length : LONGEST_SORT;
    keys = ir_sort(s->ir, in_rows_of(s, padded(s, keys, length), run), false);
    for (; run < length; run *= 2) {
        for (int64_t distance = run; distance >= LONGEST_SORT; distance /= 2)
            keys = exchanged(s, keys, distance, distance == run);
        keys = ir_sort(s->ir, in_rows_of(s, keys, LONGEST_SORT), true);
    }
    return in_rows_of(s, keys, length);
}

/* The positions of each row's least elements, in order. `ranks` use their upper 32 bits alone. */
static Node *least_by(CallSite *s, Node *ranks, int64_t count) {
    Node *keys = op2(s, OP_OR, ranks, ir_iota(s->ir, ranks->sizes, 1));
    while (length_of(keys) > LONGEST_SORT && count <= FEW_CHOSEN) {
        int64_t runs = (length_of(keys) + LONGEST_SORT - 1) / LONGEST_SORT;
        keys = sorted(s, in_rows_of(s, padded(s, keys, runs * LONGEST_SORT), LONGEST_SORT));
        keys = in_rows_of(s, first_of(s, keys, count), runs * count);
    }
    return opk(s, OP_AND, first_of(s, sorted(s, keys), count), INT32_MAX);
}

static Node *taken(CallSite *s, Node *rows, Node *positions) {
    return ir_gather(s->ir, rows, positions->sizes,
                     (Node *[]){ir_iota(s->ir, positions->sizes, 0), positions});
}

/* Integers of 64 bits do if they were widened or masked, as the positions that these ops give are.
 */
static bool fits_32_bits(Ir *ir, const Node *x) {
    if (dtype_info(x->dtype)->bytes < 8)
        return true;
    if (x->op == OP_AND) {
        Dims anywhere = known_any_index(x);
        const Expr *mask = known_at(ir, x->operands[1], &anywhere).integer;
        return mask && mask->min >= 0 && mask->max <= INT32_MAX;
    }
    bool keeps_values = x->op == OP_VIEW || x->op == OP_RESHAPE || x->op == OP_DETACH ||
                        (x->op == OP_CAST && !dtype_is_float(x->operands[0]->dtype));
    return x->dtype == I64 && keeps_values && fits_32_bits(ir, x->operands[0]);
}

/* Other elements of 64 bits are sorted by their lower halves first, and then by their upper. */
static Node *order_of_rows(CallSite *s, Node *rows, int64_t count, bool descending) {
    Node *ranks =
        dtype_is_float(rows->dtype) ? op1(s, OP_ORDINAL, widen(s, rows)) : cast(s, rows, I64);
    ranks = descending ? opk(s, OP_XOR, ranks, -1) : ranks;
    Node *lower = opk(s, OP_SHIFT_LEFT, ranks, 32);
    if (fits_32_bits(s->ir, rows))
        return least_by(s, lower, count);
    Node *order = least_by(s, opk(s, OP_XOR, lower, -0x1p63), length_of(rows));
    return taken(s, order, least_by(s, opk(s, OP_AND, taken(s, ranks, order), -0x1p32), count));
}

/* Gives the values, and then their positions. A count of NULL means all. */
static Node *choose(CallSite *s, int dim_position, const Expr *count, bool descending) {
    Node *x = arg_tensor(s, 0);
    int last = x->sizes.rank - 1, dim = arg_dim(s, dim_position, x->sizes.rank, -1);
    const Expr *length = last < 0 ? ir_int(s->ir, 0) : x->sizes.at[dim];
    count = count ? count : length;
    if (!expr_is_constant(length) || !expr_is_constant(count) || count->min < 1)
        UNSUPPORTED(s, "it needs rows of a fixed length, and a fixed count above 0");
    if (count->min > length->min)
        INVALID(s, "a row has too few elements");
    if (expr_hint(ir_numel(s->ir, x)) > MOST_KEYS)
        UNSUPPORTED(s, "it has too many elements");

    x = ir_transpose(s->ir, x, dim, last);
    Dims sizes = x->sizes;
    sizes.at[last] = count;
    Node *rows = in_rows_of(s, x, length->min);
    Node *order = order_of_rows(s, rows, count->min, descending);
    Node *positions = ir_transpose(s->ir, ir_reshape(s->ir, order, sizes), dim, last);
    site_yield(s, !last && count == length ? permutation_mark(s->ir, positions) : positions);
    return ir_transpose(s->ir, ir_reshape(s->ir, taken(s, rows, order), sizes), dim, last);
}

/* The variant is the position of `dim`. */
static Node *sort(CallSite *s) {
    return choose(s, s->rule->variant, NULL, arg_bool(s, s->rule->variant + 1, false));
}

static Node *top(CallSite *s) {
    return choose(s, 2, arg_size(s, 1, ir_int(s->ir, 0)), arg_bool(s, 3, true));
}

const Rule sort_rules[] = {
    {"sort", 3, sort, .variant = 1},
    {"sort.stable", 4, sort, .variant = 2},
    {"topk", 5, top},
    {0},
};
