/* One expression for each dimension: sizes, strides or an index. */
#pragma once

#include "daemon/compiler/algebra/expr.h"

/* More than a graph's MAX_RANK, since rules split dimensions. */
enum { MAX_DIMS = 16 };

typedef struct {
    int rank;
    const Expr *at[MAX_DIMS];
} Dims;

/* Dimensions from the outermost in memory to the innermost. */
typedef struct {
    int at[MAX_DIMS];
} Order;

/* A bit for each dimension. */
typedef uint32_t Axes;

static inline Axes axes_all(int rank) {
    return (1u << rank) - 1;
}

static inline bool axes_have(Axes axes, int dim) {
    return axes >> dim & 1;
}

#define DIMS(...) ((Dims){COUNT_OF(((const Expr *[]){__VA_ARGS__})), {__VA_ARGS__}})

Dims dims_filled(int rank, const Expr *value);
void dims_push(Dims *dims, const Expr *value);
void dims_insert(Dims *dims, int dim, const Expr *value);
/* Dimensions first .. end - 1. */
Dims dims_range(const Dims *dims, int first, int end);
Dims dims_select(const Dims *dims, Axes axes);
Dims dims_join(const Dims *a, const Dims *b);
bool dims_equal(const Dims *a, const Dims *b);
const Expr *dims_product(Algebra *algebra, const Dims *sizes);
/* Such as "[2, s0]". */
char *dims_text(Arena *arena, const Dims *dims);

Order order_row_major(void);
/* Dimensions of size 1 or stride 0 keep their positions. */
Order order_of(const Dims *sizes, const Dims *strides);
/* The strides that leave no gaps. */
Dims dims_dense(const Dims *sizes, Order order);
bool dims_are_dense(const Dims *sizes, const Dims *strides);
/* Whether two sets of strides reach the same addresses. */
bool dims_same_layout(const Dims *sizes, const Dims *a, const Dims *b);
/* How many elements of storage the tensor spans. */
const Expr *dims_span(Algebra *algebra, const Dims *sizes, const Dims *strides);

const Expr *index_flatten(Algebra *algebra, const Dims *index, const Dims *strides);
/* Sets index[d] for each d in `axes`, so that `flat` counts through them in the given order. */
void index_split(Dims *index, const Expr *flat, const Dims *sizes, Order order, Axes axes);
/* The index of the same element in row-major order, under the sizes `source`. */
Dims index_reshape(Algebra *algebra, const Dims *index, const Dims *sizes, const Dims *source);
