/* Windows that slide along a tensor's dimensions, for convolution, pooling and resizing. */
#pragma once

#include "daemon/compiler/lower/rule.h"

enum { MAX_SPATIAL = 3, MAX_AMOUNT = 1 << 30 };

typedef struct {
    int64_t at[MAX_SPATIAL];
} Amounts;

typedef struct {
    int rank;
    Amounts kernel, stride, padding, dilation;
    bool round_up;
} Window;

static inline Amounts uniform(int64_t amount) {
    return (Amounts){{amount, amount, amount}};
}

/* How far a window stretches along dimension d. */
static inline int64_t window_reach(const Window *w, int d) {
    return (w->kernel.at[d] - 1) * w->dilation.at[d] + 1;
}

/* How many windows may hold one element, along dimension d. */
static inline int64_t window_overlap(const Window *w, int d) {
    return (window_reach(w, d) + w->stride.at[d] - 1) / w->stride.at[d];
}

/* One amount may stand for all, and none for `otherwise`. */
Amounts arg_amounts(CallSite *s, int position, int rank, Amounts otherwise, int64_t least);
/* How many windows there are along dimension d, which has this size. */
const Expr *window_count(Ir *ir, const Window *w, int d, const Expr *size);
/* [..., positions..., kernel...] of x, with `fill` outside it. */
Node *windows(Ir *ir, Node *x, const Window *w, Number fill);

/* 0 .. size - 1, followed by `after` dimensions of size 1. */
Node *counting(Ir *ir, const Expr *size, int after);
/* The nearest of 0 .. size - 1. */
Node *clamp_index(Ir *ir, Node *index, const Expr *size);
/* Windows that need not be evenly spaced: x's dimension `dim` becomes the first two of `places`,
 * which has one more of size 1 for each later dimension of x. */
Node *windows_at(Ir *ir, Node *x, int dim, Node *places);
/* The sum along the axes, without them. */
Node *sum_away(Ir *ir, Node *x, Axes axes);
