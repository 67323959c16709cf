/* Softmax and the norms. They stay in float32 or wider from input to result. */
#include <float.h>
#include <math.h>

#include "daemon/compiler/lower/rule.h"

Node *formula_softmax(const Site *s, Node *x, int dim, bool safe) {
    Node *top = ir_reduce(s->p, OP_MAX, x, 1u << dim);
    Node *exp = op1(s, OP_EXP, op2(s, OP_SUB, x, top));
    Node *result = op2(s, OP_MUL, exp, kop(s, OP_DIV, 1, ir_reduce(s->p, OP_ADD, exp, 1u << dim)));
    return safe ? where(s, opk(s, OP_EQ, top, -INFINITY), like(s, x, 0), result) : result;
}

/* With TO_FLOAT, argument 2 is the flag `half_to_float` and not a dtype. */
enum { TO_FLOAT = 1, SAFE = 2, LOGARITHM = 4 };

static Node *softmax(Site *s) {
    DType own = arg_tensor(s, 0)->dtype;
    int variant = s->rule->variant;
    DType dtype = !(variant & TO_FLOAT) ? arg_dtype(s, 2, own) : arg_bool(s, 2, false) ? F32 : own;
    Node *x = arg_operand(s, 0, dtype);
    int dim = arg_dim(s, 1, x->sizes.rank, -1);
    if (!(variant & LOGARITHM))
        return cast(s, formula_softmax(s, x, dim, variant & SAFE), dtype);
    Node *shifted = op2(s, OP_SUB, x, ir_reduce(s->p, OP_MAX, x, 1u << dim));
    Node *sum = ir_reduce(s->p, OP_ADD, op1(s, OP_EXP, shifted), 1u << dim);
    return cast(s, op2(s, OP_SUB, shifted, op1(s, OP_LOG, sum)), dtype);
}

/* Eager's running mean cannot overflow. Nor can a sum of values that are first scaled by a power of
 * two, which loses nothing. */
static Node *guarded_mean(Site *s, Node *x, Axes axes) {
    Dims reduced = dims_select(&x->sizes, axes);
    double scale = exp2(ceil(log2((double)expr_hint(dims_product(s->p->algebra, &reduced)) + 1)));
    return opk(s, OP_MUL, formula_mean(s, opk(s, OP_MUL, x, 1 / scale), axes), scale);
}

typedef struct {
    Node *mean, *variance;
} Moments;

static Moments moments_of(Site *s, Node *x, Axes axes) {
    Node *mean = guarded_mean(s, x, axes);
    return (Moments){mean,
                     op2(s, OP_DIV, formula_spread(s, x, mean, axes), formula_count(s, x, axes))};
}

static Node *inverse_deviation(Site *s, Node *variance, double epsilon) {
    return op1(s, OP_RSQRT, opk(s, OP_ADD, variance, epsilon));
}

/* The optional tensor at `position`, shaped to `sizes` and in x's dtype. */
static Node *parameter(Site *s, int position, const Node *x, Dims sizes) {
    Node *given = arg_optional(s, position);
    return given ? ir_reshape(s->p, cast(s, given, x->dtype), sizes) : NULL;
}

static Node *scale_and_shift(Site *s, Node *x, Node *weight, Node *bias) {
    if (weight && bias)
        x = ir_pointwise(s->p, OP_FMA, x, weight, bias);
    else if (weight || bias)
        x = weight ? op2(s, OP_MUL, x, weight) : op2(s, OP_ADD, x, bias);
    return cast(s, x, arg_tensor(s, 0)->dtype);
}

/* The statistics' dtype differs between CPU and CUDA, so it is the graph's to state. */
static void yield_statistic(Site *s, Node *statistic) {
    size_t position = 1 + s->later_results.count;
    bool stated = position < s->call->n_types;
    site_yield(s, stated ? cast(s, statistic, (DType)s->call->types[position]->dtype) : statistic);
}

static Axes trailing_axes(Site *s, const Node *x, const Dims *sizes) {
    int first = x->sizes.rank - sizes->rank;
    Dims trailing = dims_range(&x->sizes, first < 0 ? 0 : first, x->sizes.rank);
    if (!sizes->rank || !dims_equal(&trailing, sizes))
        INVALID(s, "sizes %s do not end in %s", dims_text(s->p->arena, &x->sizes),
                dims_text(s->p->arena, sizes));
    return axes_all(x->sizes.rank) & ~axes_all(first);
}

static Node *layer_norm(Site *s) {
    Node *x = arg_float(s, 0);
    Dims sizes = arg_sizes(s, 1);
    Moments m = moments_of(s, x, trailing_axes(s, x, &sizes));
    Node *inverse = inverse_deviation(s, m.variance, arg_real(s, 4, 1e-5));
    yield_statistic(s, m.mean);
    yield_statistic(s, inverse);
    return scale_and_shift(s, op2(s, OP_MUL, op2(s, OP_SUB, x, m.mean), inverse),
                           parameter(s, 2, x, sizes), parameter(s, 3, x, sizes));
}

static Node *rms_norm(Site *s) {
    Node *x = arg_float(s, 0);
    Dims sizes = arg_sizes(s, 1);
    Node *square = formula_mean(s, op2(s, OP_MUL, x, x), trailing_axes(s, x, &sizes));
    double epsilon = arg_real(s, 3, x->dtype == F64 ? DBL_EPSILON : FLT_EPSILON);
    Node *inverse = inverse_deviation(s, square, epsilon);
    yield_statistic(s, inverse);
    return scale_and_shift(s, op2(s, OP_MUL, x, inverse), parameter(s, 2, x, sizes), NULL);
}

/* The sizes of something that varies by channel alone. */
static Dims by_channel(Site *s, const Node *x) {
    if (x->sizes.rank < 2)
        INVALID(s, "the input needs a batch and a channel dimension");
    Dims sizes = dims_filled(x->sizes.rank, ir_int(s->p, 1));
    sizes.at[1] = x->sizes.at[1];
    return sizes;
}

static Node *group_norm(Site *s) {
    Node *x = arg_float(s, 0);
    Dims channels = by_channel(s, x), grouped = x->sizes;
    const Expr *groups = arg_size(s, 6, NULL);
    grouped.at[1] = expr_div(x->sizes.at[1], groups);
    dims_insert(&grouped, 1, groups);
    Node *split = ir_reshape(s->p, x, grouped);
    Axes axes = axes_all(grouped.rank) & ~3u;
    Moments m = moments_of(s, split, axes);
    Node *inverse = inverse_deviation(s, m.variance, arg_real(s, 7, 1e-5));
    yield_statistic(s, ir_squeeze(s->p, m.mean, axes));
    yield_statistic(s, ir_squeeze(s->p, inverse, axes));
    Node *normal = op2(s, OP_MUL, op2(s, OP_SUB, split, m.mean), inverse);
    return scale_and_shift(s, ir_reshape(s->p, normal, x->sizes), parameter(s, 1, x, channels),
                           parameter(s, 2, x, channels));
}

static void update_running(Site *s, int position, Node *batch, double momentum) {
    if (arg_is_none(s, position))
        return;
    Node *old = cast(s, arg_tensor(s, position), batch->dtype);
    Node *fresh = opk(s, OP_MUL, ir_reshape(s->p, batch, old->sizes), momentum);
    site_write(s, position, op2(s, OP_ADD, opk(s, OP_MUL, old, 1 - momentum), fresh));
}

/* Marks the overload without the argument `training`. */
enum { NEVER_TRAINS = 1 };

static Node *batch_norm(Site *s) {
    Node *x = arg_float(s, 0);
    Dims channels = by_channel(s, x);
    bool may_train = s->rule->variant != NEVER_TRAINS;
    Moments m = {parameter(s, 3, x, channels), parameter(s, 4, x, channels)};
    if (may_train && arg_bool(s, 5, false)) {
        Axes axes = axes_all(x->sizes.rank) & ~2u;
        Node *count = formula_count(s, x, axes);
        if (ir_numel(s->p, x)->min == 0)
            UNSUPPORTED(s, "the batch may be empty");
        m = moments_of(s, x, axes);
        Node *unbiased =
            op2(s, OP_MUL, m.variance, op2(s, OP_DIV, count, opk(s, OP_SUB, count, 1)));
        update_running(s, 3, m.mean, arg_real(s, 6, 0.1));
        update_running(s, 4, unbiased, arg_real(s, 6, 0.1));
    } else if (!m.mean || !m.variance) {
        INVALID(s, "it needs running statistics unless it trains");
    }
    Node *inverse = inverse_deviation(s, m.variance, arg_real(s, 6 + may_train, 1e-5));
    return scale_and_shift(s, op2(s, OP_MUL, op2(s, OP_SUB, x, m.mean), inverse),
                           parameter(s, 1, x, channels), parameter(s, 2, x, channels));
}

const Rule norm_rules[] = {
    {"softmax.int", 3, softmax},
    {"_softmax", 3, softmax, .variant = TO_FLOAT},
    {"_safe_softmax", 3, softmax, .variant = SAFE},
    {"log_softmax.int", 3, softmax, .variant = LOGARITHM},
    {"_log_softmax", 3, softmax, .variant = LOGARITHM | TO_FLOAT},
    {"layer_norm native_layer_norm", 6, layer_norm},
    {"rms_norm _fused_rms_norm", 4, rms_norm},
    {"native_group_norm", 8, group_norm},
    {"batch_norm native_batch_norm", 9, batch_norm},
    {"_native_batch_norm_legit_no_training", 7, batch_norm, .variant = NEVER_TRAINS},
    {0},
};
