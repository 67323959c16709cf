/* Reductions, scans and histograms. Floats accumulate in float32 or wider. */
#include <math.h>

#include "daemon/compiler/lower/rule.h"

/* Marks the overloads without the arguments `dim` and `keepdim`. */
enum { WHOLE = 1 };

typedef struct {
    Node *x;
    Axes axes;
    bool keep;
} Reduction;

static Reduction read_reduction(CallSite *s, int dim_position, int keep_position) {
    Node *x = arg_tensor(s, 0);
    if (s->rule->variant & WHOLE)
        return (Reduction){x, axes_all(x->sizes.rank), false};
    return (Reduction){x, arg_axes(s, dim_position, x->sizes.rank),
                       arg_bool(s, keep_position, false)};
}

static Node *finish(CallSite *s, Reduction r, Node *result, DType dtype) {
    return ir_squeeze(s->ir, cast(s, result, dtype), r.keep ? 0 : r.axes);
}

static void require_elements(CallSite *s, Reduction r) {
    Dims reduced = dims_select(&r.x->sizes, r.axes);
    if (dims_product(s->ir->algebra, &reduced)->min == 0)
        INVALID(s, "there may be no elements to choose from");
}

Node *formula_guarded_mean(const CallSite *s, Node *x, Axes axes) {
    Dims reduced = dims_select(&x->sizes, axes);
    double scale = exp2(ceil(log2((double)expr_hint(dims_product(s->ir->algebra, &reduced)) + 1)));
    return opk(s, OP_MUL, ir_mean(s->ir, opk(s, OP_MUL, x, 1 / scale), axes), scale);
}

Node *formula_spread(const CallSite *s, Node *x, Node *mean, Axes axes) {
    Node *distance = op2(s, OP_SUB, x, mean);
    return ir_reduce(s->ir, OP_ADD, mul(s, distance, distance), axes);
}

/* Where there is a NaN, the extreme is one too. */
static Node *matches(const CallSite *s, Node *x, Node *extreme) {
    return op2(s, OP_OR, op2(s, OP_EQ, x, extreme), op2(s, OP_NE, x, x));
}

Node *formula_first_match(const CallSite *s, Node *x, Node *extreme, Node *positions, Axes axes) {
    Node *found = matches(s, x, extreme);
    Node *never =
        ir_constant(s->ir, positions->dtype, x->sizes, op_identity(OP_MIN, positions->dtype));
    return ir_reduce(s->ir, OP_MIN, where(s, found, positions, never), axes);
}

static DType accumulated_dtype(CallSite *s, int position, const Node *x) {
    return arg_dtype(s, position, dtype_is_float(x->dtype) ? x->dtype : I64);
}

static Node *accumulate(CallSite *s) {
    Reduction r = read_reduction(s, 1, 2);
    DType dtype = accumulated_dtype(s, s->rule->variant & WHOLE ? 1 : 3, r.x);
    return finish(s, r, ir_reduce(s->ir, s->rule->op, arg_operand(s, 0, dtype), r.axes), dtype);
}

static Node *mean(CallSite *s) {
    Reduction r = read_reduction(s, 1, 2);
    DType dtype = accumulated_dtype(s, s->rule->variant & WHOLE ? 1 : 3, r.x);
    if (!dtype_is_float(dtype))
        INVALID(s, "it needs a float dtype");
    return finish(s, r, ir_mean(s->ir, arg_operand(s, 0, dtype), r.axes), dtype);
}

/* Equal values share its gradient, as they do the primitive's, and so do NaNs. */
static Node *extreme_or_nan(CallSite *s, Op op, Node *x, Axes axes) {
    Node *best = ir_reduce(s->ir, op, x, axes);
    if (!s->lineage)
        return best;
    Node *tied = cast(s, matches(s, x, best), x->dtype);
    return site_slope(s, best, x, op2(s, OP_DIV, tied, ir_reduce(s->ir, OP_ADD, tied, axes)), NULL);
}

static Node *extreme(CallSite *s) {
    Reduction r = read_reduction(s, 1, 2);
    require_elements(s, r);
    Node *x = widen(s, r.x);
    Node *best = s->rule->variant & WHOLE ? extreme_or_nan(s, s->rule->op, x, r.axes)
                                          : ir_reduce(s->ir, s->rule->op, x, r.axes);
    return finish(s, r, best, r.x->dtype);
}

/* The row-major position within the reduced dimensions. */
static Node *positions(CallSite *s, Reduction r) {
    Dims sizes = r.x->sizes;
    for (int d = 0; d < sizes.rank; d++)
        sizes.at[d] = axes_have(r.axes, d) ? sizes.at[d] : ir_int(s->ir, 1);
    return ir_reshape(s->ir, ir_iota(s->ir, DIMS(dims_product(s->ir->algebra, &sizes)), 0), sizes);
}

/* The variant of an overload that gives the value too, and then the position. */
enum { WITH_VALUE = 2 };

static Node *extreme_position(CallSite *s) {
    Reduction r = read_reduction(s, 1, 2);
    require_elements(s, r);
    Node *x = widen(s, r.x), *best = ir_reduce(s->ir, s->rule->op, x, r.axes);
    Node *all = positions(s, r), *first = formula_first_match(s, x, best, all, r.axes);
    if (s->rule->variant != WITH_VALUE)
        return finish(s, r, first, I64);
    site_yield(s, finish(s, r, first, I64));
    return finish(s, r, site_slope(s, best, x, NULL, op2(s, OP_EQ, all, first)), r.x->dtype);
}

static Node *any_or_all(CallSite *s) {
    Reduction r = read_reduction(s, 1, 2);
    if (!arg_is_none(s, 1) && !arg_sizes(s, 1).rank)
        r.axes = 0;
    Node *result = ir_reduce(s->ir, s->rule->op, cast(s, r.x, BOOL), r.axes);
    return finish(s, r, result, r.x->dtype == U8 ? U8 : BOOL);
}

/* `op` is SQRT for the standard deviation. */
static Node *variance(CallSite *s) {
    Reduction r = read_reduction(s, 1, 3);
    Node *x = arg_float(s, 0), *centre = formula_guarded_mean(s, x, r.axes);
    Node *freedom = opk(s, OP_SUB, ir_count(s->ir, x, r.axes), arg_real(s, 2, 1));
    /* Far from zero the mean's own rounding would count as spread, so it is centred once more. */
    Node *distance = op2(s, OP_SUB, x, centre);
    Node *spread =
        x == r.x ? formula_spread(s, distance, formula_guarded_mean(s, distance, r.axes), r.axes)
                 : formula_spread(s, x, centre, r.axes);
    Node *result = op2(s, OP_DIV, spread, opk(s, OP_MAX, freedom, 0));
    Node *slope = mul(s, distance, kop(s, OP_DIV, 2, freedom));
    if (arg_is_none(s, 1) || !x->sizes.rank) {
        /* With no freedom left, eager's formula for a whole tensor has no sign. */
        Node *edge = where(s, op2(s, OP_EQ, x, centre), like(s, x, NAN), like(s, x, INFINITY));
        slope = where(s, opk(s, OP_LE, freedom, 0), edge, slope);
    }
    result = site_slope(s, result, x, slope, NULL);
    if (s->rule->op == OP_SQRT) {
        Node *root = op1(s, OP_SQRT, result);
        result = site_slope(s, root, result, kop(s, OP_DIV, 0.5, root), opk(s, OP_NE, root, 0));
    }
    site_yield(s, finish(s, r, centre, r.x->dtype));
    return finish(s, r, result, r.x->dtype);
}

static Node *log_sum_exp(CallSite *s) {
    Reduction r = read_reduction(s, 1, 2);
    DType dtype = site_float(s, r.x->dtype);
    Node *x = arg_operand(s, 0, dtype), *top = ir_reduce(s->ir, OP_MAX, x, r.axes);
    top = where(s, opk(s, OP_EQ, op1(s, OP_ABS, top), INFINITY), like(s, top, 0), top);
    Node *sum = ir_reduce(s->ir, OP_ADD, op1(s, OP_EXP, op2(s, OP_SUB, x, top)), r.axes);
    Node *y = op2(s, OP_ADD, op1(s, OP_LOG, sum), top);
    return finish(s, r, site_slope(s, y, x, op1(s, OP_EXP, op2(s, OP_SUB, x, y)), NULL), dtype);
}

/* A norm of 0 has the gradient 0. */
static Node *power_norm(CallSite *s, Node *x, double order, Axes axes) {
    if (order == 2) {
        Node *y = op1(s, OP_SQRT, ir_reduce(s->ir, OP_ADD, mul(s, x, x), axes));
        return site_slope(s, y, x, op2(s, OP_DIV, x, y), opk(s, OP_NE, y, 0));
    }
    Node *size = op1(s, OP_ABS, x);
    Node *y =
        opk(s, OP_POW, ir_reduce(s->ir, OP_ADD, opk(s, OP_POW, size, order), axes), 1 / order);
    Node *slope = mul(s, ir_sign(s->ir, x), opk(s, OP_POW, op2(s, OP_DIV, size, y), order - 1));
    return site_slope(s, y, x, slope, opk(s, OP_NE, order < 1 ? x : y, 0));
}

static Node *vector_norm(CallSite *s) {
    Reduction r = read_reduction(s, 2, 3);
    DType dtype = arg_dtype(s, 4, r.x->dtype);
    double order = arg_real(s, 1, 2);
    Node *x = cast(s, arg_float(s, 0), dtype_widened(dtype)), *size = op1(s, OP_ABS, x), *result;
    if (isinf(order) || order < 0)
        require_elements(s, r);
    if (order == 0 && s->lineage)
        UNSUPPORTED(s, "a count of elements has no gradient");
    if (isinf(order))
        result = extreme_or_nan(s, order > 0 ? OP_MAX : OP_MIN, size, r.axes);
    else if (order == 0 || order == 1)
        result =
            ir_reduce(s->ir, OP_ADD, order ? size : cast(s, opk(s, OP_NE, x, 0), x->dtype), r.axes);
    else
        result = power_norm(s, x, order, r.axes);
    return finish(s, r, result, dtype);
}

/* A running sum has no tree to keep its error small, so floats run in float64. */
static Node *scan(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    DType dtype = accumulated_dtype(s, 2, x);
    Node *wide = cast(s, cast(s, x, dtype), dtype_is_float(dtype) ? F64 : dtype);
    return cast(s, ir_scan(s->ir, s->rule->op, wide, arg_dim(s, 1, x->sizes.rank, 0)), dtype);
}

/* Up to so many bins, each counts its own elements: atomic additions to a few places would queue.
 */
enum { FEW_BINS = 256 };

static Node *count_by_bin(CallSite *s, Node *bin, Node *counts, int64_t bins) {
    Dims sizes = DIMS(ir_int(s->ir, bins));
    if (bins > FEW_BINS)
        return ir_scatter(s->ir, OP_ADD, ir_constant(s->ir, I64, sizes, (Number){0}),
                          cast(s, counts, I64), &bin);
    Node *own = op2(s, OP_EQ, bin, ir_unsqueeze(s->ir, ir_iota(s->ir, sizes, 0), 1));
    Node *ones = cast(s, op2(s, OP_AND, own, counts), I64);
    return ir_reshape(s->ir, ir_reduce(s->ir, OP_ADD, ones, 1u << 1), sizes);
}

static Node *histogram(CallSite *s) {
    Node *given = arg_tensor(s, 0);
    DType dtype = given->dtype, work = dtype_is_float(dtype) ? dtype : I64;
    int64_t bins = arg_int(s, 1, 100);
    double from = arg_real(s, 2, 0), to = arg_real(s, 3, 0);
    if (dtype_info(dtype)->bytes < 4 || bins < 1 || bins > INT32_MAX ||
        !(fabs(from) + fabs(to) <= INT32_MAX) ||
        !(dtype_is_float(dtype) ? dtype_round(dtype, from) < dtype_round(dtype, to)
                                : trunc(from) < trunc(to)))
        UNSUPPORTED(s, "it needs elements of 32 bits or more, bins, and an ordinary range");
    Node *x = ir_reshape(s->ir, cast(s, given, work), DIMS(ir_numel(s->ir, given)));
    Node *low = like(s, x, from), *high = like(s, x, to);
    Node *within = op2(s, OP_AND, op2(s, OP_LE, low, x), op2(s, OP_LE, x, high));
    Node *scaled = opk(s, OP_MUL, op2(s, OP_SUB, where(s, within, x, low), low), (double)bins);
    Node *bin = cast(s, op2(s, OP_DIV, scaled, op2(s, OP_SUB, high, low)), I64);
    return cast(s, count_by_bin(s, opk(s, OP_MIN, bin, (double)bins - 1), within, bins), dtype);
}

/* The position is that of the last of equal values, or of the last NaN. */
static Node *running_maximum(CallSite *s) {
    Ir *ir = s->ir;
    Node *x = arg_tensor(s, 0), *wide = widen(s, x), *indices[MAX_DIMS];
    int dim = arg_dim(s, 1, x->sizes.rank, 0);
    if (!x->sizes.rank)
        UNSUPPORTED(s, "the input has no dimensions");
    for (int d = 0; d < x->sizes.rank; d++)
        indices[d] = ir_iota(ir, x->sizes, d);
    Node *best = ir_scan(ir, OP_MAX, wide, dim), *here = indices[dim];
    Node *leads = op2(s, OP_OR, op2(s, OP_EQ, wide, best), op2(s, OP_NE, wide, wide));
    Node *leader = ir_scan(ir, OP_MAX, where(s, leads, here, like(s, here, 0)), dim);
    site_yield(s, leader);
    indices[dim] = ir_check(ir, leader, x->sizes.at[dim]);
    return s->lineage ? ir_gather(ir, x, x->sizes, indices) : cast(s, best, x->dtype);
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
    {"max.dim", 3, extreme_position, OP_MAX, WITH_VALUE},
    {"min.dim", 3, extreme_position, OP_MIN, WITH_VALUE},
    {"any any.dim any.dims", 3, any_or_all, OP_MAX},
    {"all all.dim all.dims", 3, any_or_all, OP_MIN},
    {"var.correction var_mean.correction", 4, variance},
    {"std.correction std_mean.correction", 4, variance, OP_SQRT},
    {"logsumexp", 3, log_sum_exp},
    {"linalg_vector_norm", 5, vector_norm},
    {"cumsum", 3, scan, OP_ADD},
    {"cumprod", 3, scan, OP_MUL},
    {"cummax", 2, running_maximum},
    {"histc", 4, histogram, .flags = IS_DETACHED},
    {0},
};
