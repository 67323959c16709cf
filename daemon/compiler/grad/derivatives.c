/* The derivative of each primitive. At ties, zeros and infinities they follow eager's op of the
 * same name. */
#include <math.h>

#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/ir/formula.h"

/* The first two operands, the result, and its gradient. */
#define A (d->node->operands[0])
#define B (d->node->operands[1])
#define Y (d->node)
#define G (d->g)

static Node *only_if(Pullback *d, Node *condition, Node *x) {
    return where(d, condition, x, like(d, x, 0));
}

static Node *unless(Pullback *d, Node *condition, Node *x) {
    return where(d, condition, like(d, x, 0), x);
}

static Node *over(Pullback *d, Node *a, Node *b) {
    return op2(d, OP_DIV, a, b);
}

static Node *negated(Pullback *d, Node *x) {
    return op1(d, OP_NEG, x);
}

static Node *square(Pullback *d, Node *x) {
    return mul(d, x, x);
}

static Node *bell(Pullback *d, Node *x) {
    return opk(d, OP_MUL, op1(d, OP_EXP, negated(d, square(d, x))), M_2_SQRTPI);
}

/* Functions of one float: what the gradient is multiplied by. */
#define SLOPES(X)                                                                                  \
    X(ABS, ir_sign(d->ir, A))                                                                      \
    X(SQRT, kop(d, OP_DIV, 0.5, Y))                                                                \
    X(RSQRT, opk(d, OP_MUL, mul(d, square(d, Y), Y), -0.5))                                        \
    X(EXP, Y)                                                                                      \
    X(EXP2, opk(d, OP_MUL, Y, M_LN2))                                                              \
    X(EXPM1, opk(d, OP_ADD, Y, 1))                                                                 \
    X(LOG, kop(d, OP_DIV, 1, A))                                                                   \
    X(LOG2, kop(d, OP_DIV, M_LOG2E, A))                                                            \
    X(LOG10, kop(d, OP_DIV, M_LOG10E, A))                                                          \
    X(LOG1P, kop(d, OP_DIV, 1, opk(d, OP_ADD, A, 1)))                                              \
    X(SIN, op1(d, OP_COS, A))                                                                      \
    X(COS, negated(d, op1(d, OP_SIN, A)))                                                          \
    X(TAN, kop(d, OP_ADD, 1, square(d, Y)))                                                        \
    X(ASIN, op1(d, OP_RSQRT, kop(d, OP_SUB, 1, square(d, A))))                                     \
    X(ACOS, negated(d, op1(d, OP_RSQRT, kop(d, OP_SUB, 1, square(d, A)))))                         \
    X(ATAN, kop(d, OP_DIV, 1, kop(d, OP_ADD, 1, square(d, A))))                                    \
    X(SINH, op1(d, OP_COSH, A))                                                                    \
    X(COSH, op1(d, OP_SINH, A))                                                                    \
    X(TANH, kop(d, OP_SUB, 1, square(d, Y)))                                                       \
    X(ASINH, op1(d, OP_RSQRT, opk(d, OP_ADD, square(d, A), 1)))                                    \
    X(ACOSH, op1(d, OP_RSQRT, opk(d, OP_SUB, square(d, A), 1)))                                    \
    X(ATANH, kop(d, OP_DIV, 1, kop(d, OP_SUB, 1, square(d, A))))                                   \
    X(ERF, bell(d, A))                                                                             \
    X(ERFC, negated(d, bell(d, A)))

static Node *of_pow(Pullback *d, int i) {
    if (!i)
        return unless(d, opk(d, OP_EQ, B, 0),
                      mul(d, G, mul(d, B, op2(d, OP_POW, A, opk(d, OP_SUB, B, 1)))));
    Node *flat = op2(d, OP_AND, opk(d, OP_EQ, A, 0), kop(d, OP_LE, 0, B));
    return mul(d, G, unless(d, flat, mul(d, Y, op1(d, OP_LOG, A))));
}

/* A tie is shared. */
static Node *of_extreme(Pullback *d, int i) {
    Node *loses = (Y->op == OP_MAX) == !i ? op2(d, OP_LT, A, B) : op2(d, OP_LT, B, A);
    return unless(d, loses, where(d, op2(d, OP_EQ, A, B), opk(d, OP_MUL, G, 0.5), G));
}

static Node *of_atan2(Pullback *d, int i) {
    Node *distance = op2(d, OP_ADD, square(d, A), square(d, B));
    Node *scale = unless(d, opk(d, OP_EQ, distance, 0), kop(d, OP_DIV, 1, distance));
    return mul(d, mul(d, G, i ? negated(d, A) : B), scale);
}

/* The product of the others, which a zero must not turn into 0 / 0. */
static Node *of_product(Pullback *d) {
    Axes axes = Y->with.axes;
    Node *zero = opk(d, OP_EQ, A, 0), *zeros = ir_reduce(d->ir, OP_ADD, cast(d, zero, I64), axes);
    Node *rest = ir_reduce(d->ir, OP_MUL, where(d, zero, like(d, A, 1), A), axes);
    return mul(d, G, where(d, zero, only_if(d, opk(d, OP_EQ, zeros, 1), rest), over(d, Y, A)));
}

static Node *of_reduce(Pullback *d) {
    if (Y->with.combiner == OP_ADD)
        return ir_expand(d->ir, G, A->sizes);
    if (Y->with.combiner == OP_MUL)
        return of_product(d);
    Node *tied = cast(d, op2(d, OP_EQ, A, Y), A->dtype);
    return mul(d, over(d, G, ir_reduce(d->ir, OP_ADD, tied, Y->with.axes)), tied);
}

static Node *sums_from_here(Pullback *d, Node *x) {
    Axes axes = Y->with.axes;
    return ir_flip(d->ir, ir_scan(d->ir, OP_ADD, ir_flip(d->ir, x, axes), __builtin_ctz(axes)),
                   axes);
}

/* In a running product, nothing after the first zero has any effect. */
static Node *of_scan(Pullback *d) {
    int dim = __builtin_ctz(Y->with.axes);
    if (Y->with.combiner == OP_ADD)
        return sums_from_here(d, G);
    Node *zero = opk(d, OP_EQ, A, 0), *zeros = ir_scan(d->ir, OP_ADD, cast(d, zero, I64), dim);
    Node *first = op2(d, OP_AND, zero, opk(d, OP_EQ, zeros, 1));
    Node *without = ir_scan(d->ir, OP_MUL, where(d, first, like(d, A, 1), A), dim);
    return where(d, opk(d, OP_EQ, zeros, 0), over(d, sums_from_here(d, mul(d, G, Y)), A),
                 only_if(d, first, sums_from_here(d, mul(d, G, without))));
}

/* Zeros like x, with `values` added at the indices. */
static Node *scatter_like(Pullback *d, const Node *x, Node *values, Node **indices) {
    Node *zeros = ir_constant(d->ir, dtype_widened(x->dtype), x->sizes, (Number){0});
    return cast(d, ir_scatter(d->ir, OP_ADD, zeros, widen(d, values), indices), x->dtype);
}

static Node *of_view(Pullback *d) {
    Ir *ir = d->ir;
    Map map = *Y->with.map;
    Axes broadcast = 0, reversed = 0;
    for (int k = 0; k < Y->sizes.rank; k++) {
        const Expr **step = &map.step.at[k], **start = &map.start.at[map.axis[k]];
        broadcast |= (Axes)(expr_is(*step, 0) && !expr_is(Y->sizes.at[k], 1)) << k;
        if ((*step)->max < 0) {
            reversed |= 1u << k;
            *start = expr_add(*start, expr_mul(*step, expr_plus(Y->sizes.at[k], -1)));
            *step = expr_times(*step, -1);
        }
    }
    Node *g = broadcast ? cast(d, ir_reduce(ir, OP_ADD, widen(d, G), broadcast), G->dtype) : G;
    g = ir_flip(ir, g, reversed);
    if (map_is_injective(&map, &g->sizes))
        return ir_update(ir, like(d, A, 0), g, map);
    Node *indices[MAX_DIMS];
    for (int dim = 0; dim < A->sizes.rank; dim++)
        indices[dim] = ir_size(ir, map.start.at[dim]);
    for (int k = 0; k < g->sizes.rank; k++)
        indices[map.axis[k]] = op2(d, OP_ADD, indices[map.axis[k]],
                                   mul(d, ir_iota(ir, g->sizes, k), ir_size(ir, map.step.at[k])));
    return scatter_like(d, A, g, indices);
}

/* False only if the node is known to be the same all along the dimension. */
static bool may_vary(const Node *node, int dim, int depth) {
    if (ir_class(node) == CLASS_SOURCE)
        return node->op == OP_IOTA && node->with.position == dim;
    if (expr_is(node->location.strides.at[dim], 0))
        return false;
    if (node->op == OP_VIEW)
        return may_vary(node->operands[0], node->with.map->axis[dim], depth);
    bool varies = ir_class(node) != CLASS_POINTWISE || !depth;
    for (int i = 0; !varies && i < node->count; i++)
        varies = may_vary(node->operands[i], dim, depth - 1);
    return varies;
}

/* Elements that are known to meet are summed first, since atomic additions to one place queue. */
static Node *of_gather(Pullback *d) {
    const Expr *zero = ir_int(d->ir, 0), *one = ir_int(d->ir, 1);
    Node *indices[MAX_DIMS];
    Axes same = 0;
    for (int i = 1; i < Y->count; i++)
        indices[i - 1] = Y->operands[i];
    for (int dim = 0; dim < Y->sizes.rank; dim++) {
        bool varies = Y->sizes.at[dim]->min < 1;
        for (int i = 1; i < Y->count; i++)
            varies |= may_vary(Y->operands[i], dim, 4);
        for (int i = 1; !varies && i < Y->count; i++)
            indices[i - 1] = ir_slice(d->ir, indices[i - 1], dim, zero, one, one);
        same |= (Axes)!varies << dim;
    }
    return scatter_like(d, A, ir_reduce(d->ir, OP_ADD, widen(d, G), same), indices);
}

static Node *of_scatter(Pullback *d, int i) {
    if (i)
        return ir_gather(d->ir, G, B->sizes, Y->operands + 2);
    return Y->with.combiner == OP_ADD
               ? G
               : ir_scatter(d->ir, OP_COPY, G, like(d, B, 0), Y->operands + 2);
}

static Node *transposed(Pullback *d, Node *x) {
    return ir_transpose(d->ir, x, 1, 2);
}

/* A matrix's gradient is made in the matrix's own layout, which spares a copy. */
static Node *of_matmul(Pullback *d, int i) {
    Node *x = Y->operands[i];
    if (i == 2)
        return cast(d, ir_squeeze(d->ir, ir_reduce(d->ir, OP_ADD, widen(d, G), 3), 3), x->dtype);
    Node *left = i ? transposed(d, A) : G, *right = i ? G : transposed(d, B);
    if (left->sizes.at[2]->min < 1)
        arena_fail(d->ir->arena, ERROR_UNSUPPORTED, "its gradient may be a sum of no products");
    if (ir_order(x).at[2] != 1)
        return ir_matmul(d->ir, left, right, NULL);
    Node *flipped = transposed(d, right);
    return transposed(d, ir_matmul(d->ir, flipped, transposed(d, left), NULL));
}

/* The rest: the gradient of operand number i. */
#define RULES(X)                                                                                   \
    X(CAST, cast(d, G, A->dtype))                                                                  \
    X(WHERE, i == 1 ? only_if(d, A, G) : unless(d, A, G))                                          \
    X(ADD, G)                                                                                      \
    X(SUB, i ? negated(d, G) : G)                                                                  \
    X(MUL, mul(d, G, i ? A : B))                                                                   \
    X(NEG, negated(d, G))                                                                          \
    X(FMA, i == 2 ? G : mul(d, G, i ? A : B))                                                      \
    X(DIV, i ? mul(d, negated(d, G), over(d, Y, B)) : over(d, G, B))                               \
    X(FMOD, i ? mul(d, negated(d, G), op1(d, OP_TRUNC, over(d, A, B))) : G)                        \
    X(POW, of_pow(d, i))                                                                           \
    X(MAX, of_extreme(d, i))                                                                       \
    X(MIN, of_extreme(d, i))                                                                       \
    X(COPYSIGN, i ? NULL : mul(d, G, unless(d, opk(d, OP_EQ, A, 0), over(d, Y, A))))               \
    X(ATAN2, of_atan2(d, i))                                                                       \
    X(RESHAPE, ir_reshape(d->ir, G, A->sizes))                                                     \
    X(VIEW, of_view(d))                                                                            \
    X(COPY, G)                                                                                     \
    X(UPDATE, i ? ir_view(d->ir, G, B->sizes, *Y->with.map)                                        \
                : ir_update(d->ir, G, like(d, B, 0), *Y->with.map))                                \
    X(GATHER, of_gather(d))                                                                        \
    X(SCATTER, of_scatter(d, i))                                                                   \
    X(REDUCE, of_reduce(d))                                                                        \
    X(SCAN, of_scan(d))                                                                            \
    X(MATMUL, of_matmul(d, i))

#define RULE(op, formula)                                                                          \
    static Node *derive_##op(Pullback *d, int i) {                                                 \
        (void)i;                                                                                   \
        return (formula);                                                                          \
    }
#define SLOPE(op, formula) RULE(op, mul(d, G, formula))
#define ENTRY(op, formula) [OP_##op] = derive_##op,

RULES(RULE)
SLOPES(SLOPE)

Derivative *derivative_of(const Node *node) {
    static Derivative *const table[OP_COUNT] = {RULES(ENTRY) SLOPES(ENTRY)};
    return node->op == OP_DERIVED ? node->with.derivative : table[node->op];
}
