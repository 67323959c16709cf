/* Reductions and scans. Floats accumulate in float32 or wider. */
#include <math.h>

#include "daemon/compiler/lower/rule.h"

/* Marks the overloads without the arguments `dim` and `keepdim`. */
enum { WHOLE = 1 };

typedef struct {
    Node *x;
    Axes axes;
    bool keep;
} Reduction;

static Reduction read_reduction(Site *s, int dim_position, int keep_position) {
    Node *x = arg_tensor(s, 0);
    if (s->rule->variant & WHOLE)
        return (Reduction){x, axes_all(x->sizes.rank), false};
    return (Reduction){x, arg_axes(s, dim_position, x->sizes.rank),
                       arg_bool(s, keep_position, false)};
}

static Node *finish(Site *s, Reduction r, Node *result, DType dtype) {
    return ir_squeeze(s->p, cast(s, result, dtype), r.keep ? 0 : r.axes);
}

static void require_elements(Site *s, Reduction r) {
    Dims reduced = dims_select(&r.x->sizes, r.axes);
    if (dims_product(s->p->algebra, &reduced)->min == 0)
        INVALID(s, "there may be no elements to choose from");
}

Node *formula_count(const Site *s, const Node *x, Axes axes) {
    Dims reduced = dims_select(&x->sizes, axes);
    return cast(s, ir_size(s->p, dims_product(s->p->algebra, &reduced)), x->dtype);
}

Node *formula_mean(const Site *s, Node *x, Axes axes) {
    return op2(s, OP_DIV, ir_reduce(s->p, OP_ADD, x, axes), formula_count(s, x, axes));
}

Node *formula_spread(const Site *s, Node *x, Node *mean, Axes axes) {
    Node *distance = op2(s, OP_SUB, x, mean);
    return ir_reduce(s->p, OP_ADD, op2(s, OP_MUL, distance, distance), axes);
}

Node *formula_first_match(const Site *s, Node *x, Node *extreme, Node *positions, Axes axes) {
    Node *matches = op2(s, OP_OR, op2(s, OP_EQ, x, extreme), op2(s, OP_NE, x, x));
    Node *never = ir_constant(s->p, I64, x->sizes, op_identity(OP_MIN, I64));
    return ir_reduce(s->p, OP_MIN, where(s, matches, positions, never), axes);
}

static DType accumulated_dtype(Site *s, int position, const Node *x) {
    return arg_dtype(s, position, dtype_is_float(x->dtype) ? x->dtype : I64);
}

static Node *accumulate(Site *s) {
    Reduction r = read_reduction(s, 1, 2);
    DType dtype = accumulated_dtype(s, s->rule->variant & WHOLE ? 1 : 3, r.x);
    return finish(s, r, ir_reduce(s->p, s->rule->op, arg_operand(s, 0, dtype), r.axes), dtype);
}

static Node *mean(Site *s) {
    Reduction r = read_reduction(s, 1, 2);
    DType dtype = accumulated_dtype(s, s->rule->variant & WHOLE ? 1 : 3, r.x);
    if (!dtype_is_float(dtype))
        INVALID(s, "it needs a float dtype");
    return finish(s, r, formula_mean(s, arg_operand(s, 0, dtype), r.axes), dtype);
}

static Node *extreme(Site *s) {
    Reduction r = read_reduction(s, 1, 2);
    require_elements(s, r);
    return finish(s, r, ir_reduce(s->p, s->rule->op, widen(s, r.x), r.axes), r.x->dtype);
}

/* The row-major position within the reduced dimensions. */
static Node *positions(Site *s, Reduction r) {
    Dims sizes = r.x->sizes;
    for (int d = 0; d < sizes.rank; d++)
        sizes.at[d] = axes_have(r.axes, d) ? sizes.at[d] : ir_int(s->p, 1);
    return ir_reshape(s->p, ir_iota(s->p, DIMS(dims_product(s->p->algebra, &sizes)), 0), sizes);
}

static Node *extreme_position(Site *s) {
    Reduction r = read_reduction(s, 1, 2);
    require_elements(s, r);
    Node *x = widen(s, r.x), *best = ir_reduce(s->p, s->rule->op, x, r.axes);
    return finish(s, r, formula_first_match(s, x, best, positions(s, r), r.axes), I64);
}

static Node *extreme_and_position(Site *s) {
    site_yield(s, extreme_position(s));
    return extreme(s);
}

static Node *any_or_all(Site *s) {
    Reduction r = read_reduction(s, 1, 2);
    if (!arg_is_none(s, 1) && !arg_sizes(s, 1).rank)
        r.axes = 0;
    Node *result = ir_reduce(s->p, s->rule->op, cast(s, r.x, BOOL), r.axes);
    return finish(s, r, result, r.x->dtype == U8 ? U8 : BOOL);
}

/* `op` is SQRT for the standard deviation. */
static Node *variance(Site *s) {
    Reduction r = read_reduction(s, 1, 3);
    Node *x = arg_float(s, 0), *centre = formula_mean(s, x, r.axes);
    Node *freedom = opk(s, OP_SUB, formula_count(s, x, r.axes), arg_real(s, 2, 1));
    /* Far from zero the mean's own rounding would count as spread, so it is centred once more. */
    Node *distance = op2(s, OP_SUB, x, centre);
    Node *spread = x == r.x ? formula_spread(s, distance, formula_mean(s, distance, r.axes), r.axes)
                            : formula_spread(s, x, centre, r.axes);
    Node *result = op2(s, OP_DIV, spread, opk(s, OP_MAX, freedom, 0));
    site_yield(s, finish(s, r, centre, r.x->dtype));
    return finish(s, r, s->rule->op == OP_SQRT ? op1(s, OP_SQRT, result) : result, r.x->dtype);
}

static Node *log_sum_exp(Site *s) {
    Reduction r = read_reduction(s, 1, 2);
    DType dtype = site_float(s, r.x->dtype);
    Node *x = arg_operand(s, 0, dtype), *top = ir_reduce(s->p, OP_MAX, x, r.axes);
    top = where(s, opk(s, OP_EQ, op1(s, OP_ABS, top), INFINITY), like(s, top, 0), top);
    Node *sum = ir_reduce(s->p, OP_ADD, op1(s, OP_EXP, op2(s, OP_SUB, x, top)), r.axes);
    return finish(s, r, op2(s, OP_ADD, op1(s, OP_LOG, sum), top), dtype);
}

static Node *vector_norm(Site *s) {
    Reduction r = read_reduction(s, 2, 3);
    DType dtype = arg_dtype(s, 4, r.x->dtype);
    double order = arg_real(s, 1, 2);
    Node *x = op1(s, OP_ABS, cast(s, arg_float(s, 0), dtype_widened(dtype))), *result;
    if (isinf(order) || order < 0)
        require_elements(s, r);
    if (isinf(order))
        result = ir_reduce(s->p, order > 0 ? OP_MAX : OP_MIN, x, r.axes);
    else if (order == 0 || order == 1)
        result =
            ir_reduce(s->p, OP_ADD, order ? x : cast(s, opk(s, OP_NE, x, 0), x->dtype), r.axes);
    else if (order == 2)
        result = op1(s, OP_SQRT, ir_reduce(s->p, OP_ADD, op2(s, OP_MUL, x, x), r.axes));
    else
        result =
            opk(s, OP_POW, ir_reduce(s->p, OP_ADD, opk(s, OP_POW, x, order), r.axes), 1 / order);
    return finish(s, r, result, dtype);
}

/* A running sum has no tree to keep its error small, so floats run in float64. */
static Node *scan(Site *s) {
    Node *x = arg_tensor(s, 0);
    DType dtype = accumulated_dtype(s, 2, x);
    Node *wide = cast(s, cast(s, x, dtype), dtype_is_float(dtype) ? F64 : dtype);
    return cast(s, ir_scan(s->p, s->rule->op, wide, arg_dim(s, 1, x->sizes.rank, 0)), dtype);
}

const Rule reduction_rules[] = {
    {"sum", 2, accumulate, OP_ADD, WHOLE},
    {"sum.dim_IntList", 4, accumulate, OP_ADD},
    {"prod", 2, accumulate, OP_MUL, WHOLE},
    {"prod.dim_int", 4, accumulate, OP_MUL},
    {"mean", 2, mean, .variant = WHOLE},
    {"mean.dim", 4, mean},
    {"max", 1, extreme, OP_MAX, WHOLE},
    {"min", 1, extreme, OP_MIN, WHOLE},
    {"amax", 3, extreme, OP_MAX},
    {"amin", 3, extreme, OP_MIN},
    {"argmax", 3, extreme_position, OP_MAX},
    {"argmin", 3, extreme_position, OP_MIN},
    {"max.dim", 3, extreme_and_position, OP_MAX},
    {"min.dim", 3, extreme_and_position, OP_MIN},
    {"any any.dim any.dims", 3, any_or_all, OP_MAX},
    {"all all.dim all.dims", 3, any_or_all, OP_MIN},
    {"var.correction var_mean.correction", 4, variance},
    {"std.correction std_mean.correction", 4, variance, OP_SQRT},
    {"logsumexp", 3, log_sum_exp},
    {"linalg_vector_norm", 5, vector_norm},
    {"cumsum", 3, scan, OP_ADD},
    {"cumprod", 3, scan, OP_MUL},
    {0},
};
