#include "daemon/compiler/ir/known.h"

#include <math.h>

enum { MOST_VISITS = 2000 };

/* Integers stay so small that neither an i64 nor a double could spoil them. */
static const double LARGEST = 0x1p32;
static const Known UNKNOWN = {0};

typedef struct {
    Ir *ir;
    int visits;
} Search;

static Known evaluate(Search *s, const Node *node, const Dims *index);

bool known_is_constant(Known known) {
    return known.test && known.yes == known.no;
}

bool known_by_test(Known *known, const Expr *test) {
    if (known->test == expr_plus(expr_times(test, -1), -1))
        *known = (Known){known->integer, test, known->no, known->yes};
    return known->test == test || known_is_constant(*known);
}

Dims known_any_index(const Node *node) {
    Dims index = node->sizes;
    for (int d = 0; d < index.rank; d++)
        index.at[d] = expr_variable(node->sizes.at[d], 0);
    return index;
}

static Known of_test(Search *s, DType dtype, const Expr *test, double yes, double no) {
    const Expr *zero = ir_int(s->ir, 0);
    if (!dtype_is_float(dtype) && !(fabs(yes) <= LARGEST && fabs(no) <= LARGEST))
        return UNKNOWN;
    if (expr_proves_le(zero, test))
        no = yes;
    else if (expr_proves_lt(test, zero))
        yes = no;
    bool is_integer = yes == no && !dtype_is_float(dtype);
    return (Known){is_integer ? ir_int(s->ir, (int64_t)yes) : NULL, test, yes, no};
}

static Known of_constant(Search *s, DType dtype, double value) {
    return of_test(s, dtype, ir_int(s->ir, 0), value, value);
}

static Known of_integer(Search *s, DType dtype, const Expr *value) {
    if (value->min < dtype_info(dtype)->min || value->max > dtype_info(dtype)->max)
        return UNKNOWN;
    return expr_is_constant(value) ? of_constant(s, dtype, (double)value->min) : (Known){value};
}

static bool is_within(Search *s, const Expr *position, const Expr *size) {
    return expr_proves_le(ir_int(s->ir, 0), position) && expr_proves_lt(position, size);
}

static Known on_integers(Search *s, const Node *node, const Expr *a, const Expr *b) {
    bool differ = expr_proves_lt(a, b) || expr_proves_lt(b, a);
    switch (node->op) {
    case OP_CAST:
        return dtype_info(node->dtype)->kind == KIND_INTEGER ? of_integer(s, node->dtype, a)
                                                             : UNKNOWN;
    case OP_CHECK: return is_within(s, a, node->with.size) ? of_integer(s, I64, a) : UNKNOWN;
    case OP_ADD: return of_integer(s, node->dtype, expr_add(a, b));
    case OP_SUB: return of_integer(s, node->dtype, expr_sub(a, b));
    case OP_LE: return of_test(s, BOOL, expr_sub(b, a), 1, 0);
    case OP_LT: return of_test(s, BOOL, expr_plus(expr_sub(b, a), -1), 1, 0);
    case OP_EQ:
    case OP_NE:
        return a == b || differ ? of_constant(s, BOOL, differ == (node->op == OP_NE)) : UNKNOWN;
    default: return UNKNOWN;
    }
}

/* Before it is rounded to the node's dtype. NaN if it is not known. */
static double compute(const Node *node, const double *x) {
    switch (node->op) {
    case OP_CAST: return x[0];
    case OP_WHERE: return x[0] != 0 ? x[1] : x[2];
    case OP_ADD: return x[0] + x[1];
    case OP_SUB: return x[0] - x[1];
    case OP_MUL: return x[0] * x[1];
    case OP_EQ: return x[0] == x[1];
    case OP_NE: return x[0] != x[1];
    case OP_AND: return (double)((int64_t)x[0] & (int64_t)x[1]);
    case OP_OR: return (double)((int64_t)x[0] | (int64_t)x[1]);
    case OP_XOR: return (double)((int64_t)x[0] ^ (int64_t)x[1]);
    default: return NAN;
    }
}

static double value_of(DType dtype, Number number) {
    return dtype_is_float(dtype) ? number.real : (double)number.integer;
}

/* Of operands that all depend on one test. */
static Known on_both_sides(Search *s, const Node *node, Known *operands) {
    const Expr *test = ir_int(s->ir, 0);
    for (int i = 0; i < node->count; i++)
        test = operands[i].test && !known_is_constant(operands[i]) ? operands[i].test : test;
    double sides[2][3] = {0}, results[2];
    for (int i = 0; i < node->count; i++) {
        if (!known_by_test(&operands[i], test))
            return UNKNOWN;
        sides[0][i] = operands[i].yes;
        sides[1][i] = operands[i].no;
    }
    for (int side = 0; side < 2; side++) {
        double result = compute(node, sides[side]);
        if (isnan(result) || (!dtype_is_float(node->dtype) && fabs(result) > LARGEST))
            return UNKNOWN;
        results[side] = value_of(node->dtype, number_of(node->dtype, result));
    }
    return of_test(s, node->dtype, test, results[0], results[1]);
}

static Known of_pointwise(Search *s, const Node *node, const Dims *index) {
    Known operands[3] = {evaluate(s, node->operands[0], index)};
    if (dtype_is_float8(node->dtype) || (!operands[0].test && !operands[0].integer))
        return UNKNOWN;
    if (node->op == OP_WHERE && known_is_constant(operands[0]))
        return evaluate(s, node->operands[operands[0].yes != 0 ? 1 : 2], index);
    for (int i = 1; i < node->count; i++)
        operands[i] = evaluate(s, node->operands[i], index);
    Known known = on_both_sides(s, node, operands);
    const Expr *a = operands[0].integer, *b = operands[node->count - 1].integer;
    return !known.test && a && b ? on_integers(s, node, a, b) : known;
}

/* Only where the index is known to lie within the piece, or known not to. */
static Known of_update(Search *s, const Node *node, const Dims *index) {
    const Node *piece = node->operands[1];
    const Map *map = node->with.map;
    Dims inner = *index;
    bool is_inside = true;
    if (piece->sizes.rank != index->rank)
        return UNKNOWN;
    for (int d = 0; d < index->rank; d++)
        if (!expr_is(piece->sizes.at[d], 1) && (map->axis[d] != d || !expr_is(map->step.at[d], 1)))
            return UNKNOWN;
    for (int d = 0; d < index->rank; d++) {
        const Expr *at = inner.at[d] = expr_sub(index->at[d], map->start.at[d]);
        if (expr_proves_lt(at, ir_int(s->ir, 0)) || expr_proves_le(piece->sizes.at[d], at))
            return evaluate(s, node->operands[0], index);
        is_inside &= is_within(s, at, piece->sizes.at[d]);
    }
    return is_inside ? evaluate(s, piece, &inner) : UNKNOWN;
}

static Known of_gather(Search *s, const Node *node, const Dims *index) {
    Dims at = node->operands[0]->sizes;
    for (int d = 0; d < at.rank; d++)
        if (!(at.at[d] = evaluate(s, node->operands[1 + d], index).integer))
            return UNKNOWN;
    return evaluate(s, node->operands[0], &at);
}

/* A running sum of one integer. A row's first element is often made apart from the others. */
static Known of_scan(Search *s, const Node *node, const Dims *index) {
    int dim = __builtin_ctz(node->with.axes);
    if (node->with.combiner != OP_ADD || node->dtype != I64 || node->sizes.at[dim]->min < 2)
        return UNKNOWN;
    Dims first = *index, later = *index;
    first.at[dim] = ir_int(s->ir, 0);
    later.at[dim] = expr_plus(expr_variable(expr_plus(node->sizes.at[dim], -1), 0), 1);
    Known a = evaluate(s, node->operands[0], &first), b = evaluate(s, node->operands[0], &later);
    if (!known_is_constant(a) || !known_is_constant(b) || fabs(b.yes) > 1)
        return UNKNOWN;
    return of_integer(s, I64, expr_add(a.integer, expr_mul(b.integer, index->at[dim])));
}

static Known evaluate(Search *s, const Node *node, const Dims *index) {
    if (++s->visits > MOST_VISITS)
        return UNKNOWN;
    Dims at;
    switch (node->op) {
    case OP_CONSTANT:
        return of_constant(s, node->dtype, value_of(node->dtype, node->with.constant));
    case OP_SIZE:
        return node->dtype == I64 && node->with.size->min >= 0 ? of_integer(s, I64, node->with.size)
                                                               : UNKNOWN;
    case OP_IOTA: return of_integer(s, I64, index->at[node->with.position]);
    case OP_RESHAPE:
        at = index_reshape(s->ir->algebra, index, &node->sizes, &node->operands[0]->sizes);
        return evaluate(s, node->operands[0], &at);
    case OP_VIEW: at = map_apply(node->with.map, index); return evaluate(s, node->operands[0], &at);
    case OP_ALIAS:
    case OP_DETACH:
    case OP_COPY: return evaluate(s, node->operands[0], index);
    case OP_UPDATE: return of_update(s, node, index);
    case OP_GATHER: return of_gather(s, node, index);
    case OP_SCAN: return of_scan(s, node, index);
    default: return ir_class(node) == CLASS_POINTWISE ? of_pointwise(s, node, index) : UNKNOWN;
    }
}

Known known_at(Ir *ir, const Node *node, const Dims *index) {
    return evaluate(&(Search){ir}, node, index);
}
