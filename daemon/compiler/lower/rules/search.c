/* Ops that look for values among others. None has a gradient. */
#include <string.h>

#include "daemon/compiler/lower/window.h"

/* `isin` compares each element with at most this many. Eager sorts longer lists. */
enum { MAX_CANDIDATES = 256 };

/* Eager's own steps, so that NaNs and unsorted rows give its answers too. */
static Node *bisect(CallSite *s, Node *sorted, Node *values, bool right) {
    Ir *ir = s->ir;
    int last = sorted->sizes.rank - 1;
    const Expr *length = sorted->sizes.at[last];
    if (!expr_is_constant(length))
        UNSUPPORTED(s, "the number of steps is symbolic");
    Node *indices[MAX_DIMS];
    for (int d = 0; d < last; d++)
        indices[d] = ir_iota(ir, values->sizes, d);
    Node *low = ir_constant(ir, I64, values->sizes, (Number){0}), *high = ir_size(ir, length);
    for (int64_t left = length->min; left; left /= 2) {
        Node *middle = opk(s, OP_SHIFT_RIGHT, op2(s, OP_ADD, low, high), 1);
        indices[last] = ir_check(ir, clamp_index(ir, middle, length), length);
        Node *probe = ir_gather(ir, sorted, values->sizes, indices);
        Node *is_past = op2(s, right ? OP_LT : OP_LE, values, probe);
        low = where(s, is_past, low, op2(s, OP_MIN, opk(s, OP_ADD, middle, 1), high));
        high = where(s, is_past, middle, high);
    }
    return low;
}

/* The variant is the position of the sorted tensor. */
static Node *search_sorted(CallSite *s) {
    DType dtype = site_promote(s, 0, 1);
    Node *sorted = widen(s, arg_as(s, s->rule->variant, dtype));
    Node *values = widen(s, arg_as(s, !s->rule->variant, dtype));
    if (!sorted->sizes.rank)
        INVALID(s, "the sorted tensor needs a dimension");
    Dims rows = dims_range(&sorted->sizes, 0, sorted->sizes.rank - 1);
    Dims asked = dims_range(&values->sizes, 0, rows.rank);
    if (rows.rank && (values->sizes.rank != sorted->sizes.rank || !dims_equal(&rows, &asked)))
        INVALID(s, "the values must have a row for each sorted row");
    if (!arg_is_none(s, 5))
        UNSUPPORTED(s, "it has a sorter");
    bool right = arg_bool(s, 3, false) || !strcmp(arg_word(s, 4, "left"), "right");
    return cast(s, bisect(s, sorted, values, right), arg_bool(s, 2, false) ? I32 : I64);
}

static Node *is_in(CallSite *s) {
    DType dtype = site_promote(s, 0, 1);
    Node *x = widen(s, arg_as(s, 0, dtype)), *candidates = widen(s, arg_as(s, 1, dtype));
    const Expr *count = ir_numel(s->ir, candidates);
    if (count->max > MAX_CANDIDATES)
        UNSUPPORTED(s, "there may be over %d values to compare with", MAX_CANDIDATES);
    Node *matches = op2(s, OP_EQ, ir_unsqueeze(s->ir, x, x->sizes.rank),
                        ir_reshape(s->ir, candidates, DIMS(count)));
    Axes last = 1u << x->sizes.rank;
    return opk(s, OP_XOR, ir_squeeze(s->ir, ir_reduce(s->ir, OP_MAX, matches, last), last),
               arg_bool(s, 3, false));
}

const Rule search_rules[] = {
    {"searchsorted.Tensor", 6, search_sorted, .variant = 0},
    {"bucketize.Tensor", 4, search_sorted, .variant = 1},
    {"isin.Tensor_Tensor", 4, is_in},
    {0},
};
