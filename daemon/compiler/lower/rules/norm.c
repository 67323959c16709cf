/* The norms. They stay in float32 or wider from input to result. */
#include <float.h>
#include <math.h>

#include "daemon/compiler/lower/rule.h"
#include "daemon/compiler/passes/passes.h"

typedef struct {
    Node *mean, *variance;
} Moments;

static Moments rough_moments(CallSite *s, Node *x, Axes axes) {
    Node *mean = formula_guarded_mean(s, x, axes);
    return (Moments){mean,
                     op2(s, OP_DIV, formula_spread(s, x, mean, axes), ir_count(s->ir, x, axes))};
}

/* The mean of equal numbers may be an ulp from them, which a norm would magnify. The pass that sums
 * the squared distances finds that drift too. */
static Moments refined_moments(CallSite *s, Node *x, Axes axes) {
    Moments m = rough_moments(s, x, axes);
    Node *drift = ir_mean(s->ir, op2(s, OP_SUB, x, m.mean), axes);
    drift = where(s, opk(s, OP_LT, m.variance, INFINITY), drift, like(s, drift, 0));
    return (Moments){op2(s, OP_ADD, m.mean, drift),
                     opk(s, OP_MAX, op2(s, OP_SUB, m.variance, mul(s, drift, drift)), 0)};
}

/* Rows too long for a block are read once, not twice. Each piece of one is measured from its own
 * first element, which is near enough to its mean that little cancels. */
static Moments piecewise_moments(CallSite *s, const Cut *cut) {
    Ir *ir = s->ir;
    Axes pieces = 1u << cut->dim, along = pieces << 1;
    Node *origin =
        ir_slice(ir, cut->node, cut->dim + 1, ir_int(ir, 0), ir_int(ir, 1), ir_int(ir, 1));
    Node *distance = op2(s, OP_SUB, cut->node, origin), *drift = ir_mean(ir, distance, along);
    Node *within =
        op2(s, OP_SUB, ir_mean(ir, mul(s, distance, distance), along), mul(s, drift, drift));
    Moments apart = refined_moments(s, op2(s, OP_ADD, origin, drift), pieces);
    Node *variance = op2(s, OP_ADD, ir_mean(ir, opk(s, OP_MAX, within, 0), pieces), apart.variance);
    return (Moments){cut_restore(ir, cut, apart.mean), cut_restore(ir, cut, variance)};
}

/* How many equal numbers of that dtype have an exact sum in a float32. */
static int64_t most_exact_terms(DType dtype) {
    return dtype == BF16 ? 1 << 16 : dtype == F16 ? 1 << 13 : 1;
}

static Moments moments_of(CallSite *s, Node *x, Axes axes) {
    Cut cut;
    if (cut_rows(s->ir, x, axes, NULL, &cut))
        return piecewise_moments(s, &cut);
    Dims reduced = dims_select(&x->sizes, axes);
    bool is_exact =
        dims_product(s->ir->algebra, &reduced)->max <= most_exact_terms(arg_tensor(s, 0)->dtype);
    return (is_exact ? rough_moments : refined_moments)(s, x, axes);
}

/* Operands: the result, x, x normalized, and by what that is scaled. `position` says whether
 * x was centred. */
static Node *normalized_gradient(Pullback *d, int operand) {
    if (operand != 1)
        return operand ? NULL : d->g;
    Node *normal = d->node->operands[2], *rest = d->g;
    Axes axes = d->node->with.axes;
    Node *share = kop(d, OP_DIV, 1, ir_count(d->ir, normal, axes));
    Node *along = mul(d, ir_reduce(d->ir, OP_ADD, mul(d, d->g, normal), axes), share);
    if (d->node->with.position)
        rest = op2(d, OP_SUB, rest, mul(d, ir_reduce(d->ir, OP_ADD, d->g, axes), share));
    return mul(d, op2(d, OP_SUB, rest, mul(d, normal, along)), d->node->operands[3]);
}

bool formula_is_norm(const Node *node) {
    return (node->op == OP_CAST ? node->operands[0] : node)->with.derivative == normalized_gradient;
}

/* (x - mean) * inverse, where both are x's own over `axes`. The mean may be NULL. */
static Node *normalize(CallSite *s, Node *x, Node *mean, Node *inverse, Axes axes) {
    Node *normal = mul(s, mean ? op2(s, OP_SUB, x, mean) : x, inverse);
    Attributes with = {.derivative = normalized_gradient, .position = mean != NULL, .axes = axes};
    return ir_derived(s->ir, with, 4, (Node *[]){ir_detach(s->ir, normal), x, normal, inverse});
}

static Node *inverse_deviation(CallSite *s, Node *variance, double epsilon) {
    return op1(s, OP_RSQRT, opk(s, OP_ADD, variance, epsilon));
}

/* The optional tensor at `position`, shaped to `sizes` and in x's dtype. */
static Node *parameter(CallSite *s, int position, const Node *x, Dims sizes) {
    Node *given = arg_optional(s, position);
    return given ? ir_reshape(s->ir, cast(s, given, x->dtype), sizes) : NULL;
}

static Node *scale_and_shift(CallSite *s, Node *x, Node *weight, Node *bias) {
    if (weight && bias)
        x = ir_pointwise(s->ir, OP_FMA, x, weight, bias);
    else if (weight || bias)
        x = weight ? mul(s, x, weight) : op2(s, OP_ADD, x, bias);
    return x;
}

static Node *narrow(CallSite *s, Node *result) {
    return cast(s, result, arg_tensor(s, 0)->dtype);
}

/* The statistics' dtype differs between CPU and CUDA, so it is the graph's to state. */
static void yield_statistic(CallSite *s, Node *statistic) {
    size_t position = 1 + s->later_results.count;
    statistic = ir_detach(s->ir, statistic);
    bool stated = position < s->call->n_types;
    site_yield(s, stated ? cast(s, statistic, (DType)s->call->types[position]->dtype) : statistic);
}

static Axes trailing_axes(CallSite *s, const Node *x, const Dims *sizes) {
    int first = x->sizes.rank - sizes->rank;
    Dims trailing = dims_range(&x->sizes, first < 0 ? 0 : first, x->sizes.rank);
    if (!sizes->rank || !dims_equal(&trailing, sizes))
        INVALID(s, "sizes %s do not end in %s", dims_text(s->ir->arena, &x->sizes),
                dims_text(s->ir->arena, sizes));
    return axes_all(x->sizes.rank) & ~axes_all(first);
}

static Node *layer_norm(CallSite *s) {
    Node *x = arg_float(s, 0);
    Dims sizes = arg_sizes(s, 1);
    Axes axes = trailing_axes(s, x, &sizes);
    Moments m = moments_of(s, x, axes);
    Node *inverse = inverse_deviation(s, m.variance, arg_real(s, 4, 1e-5));
    yield_statistic(s, m.mean);
    yield_statistic(s, inverse);
    return narrow(s, scale_and_shift(s, normalize(s, x, m.mean, inverse, axes),
                                     parameter(s, 2, x, sizes), parameter(s, 3, x, sizes)));
}

static Node *rms_norm(CallSite *s) {
    Node *x = arg_float(s, 0);
    Dims sizes = arg_sizes(s, 1);
    Axes axes = trailing_axes(s, x, &sizes);
    Node *square = ir_mean(s->ir, mul(s, x, x), axes);
    double epsilon = arg_real(s, 3, x->dtype == F64 ? DBL_EPSILON : FLT_EPSILON);
    Node *inverse = inverse_deviation(s, square, epsilon);
    yield_statistic(s, inverse);
    return narrow(s, scale_and_shift(s, normalize(s, x, NULL, inverse, axes),
                                     parameter(s, 2, x, sizes), NULL));
}

/* The sizes of something that varies by channel alone. */
static Dims by_channel(CallSite *s, const Node *x) {
    if (x->sizes.rank < 2)
        INVALID(s, "the input needs a batch and a channel dimension");
    Dims sizes = dims_filled(x->sizes.rank, ir_int(s->ir, 1));
    sizes.at[1] = x->sizes.at[1];
    return sizes;
}

static Node *group_norm(CallSite *s) {
    Node *x = arg_float(s, 0);
    Dims channels = by_channel(s, x), grouped = x->sizes;
    const Expr *groups = arg_size(s, 6, NULL);
    grouped.at[1] = expr_div(x->sizes.at[1], groups);
    dims_insert(&grouped, 1, groups);
    Node *split = ir_reshape(s->ir, x, grouped);
    Axes axes = axes_all(grouped.rank) & ~3u;
    Moments m = moments_of(s, split, axes);
    Node *inverse = inverse_deviation(s, m.variance, arg_real(s, 7, 1e-5));
    yield_statistic(s, ir_squeeze(s->ir, m.mean, axes));
    yield_statistic(s, ir_squeeze(s->ir, inverse, axes));
    Node *normal = ir_reshape(s->ir, normalize(s, split, m.mean, inverse, axes), x->sizes);
    return narrow(
        s, scale_and_shift(s, normal, parameter(s, 1, x, channels), parameter(s, 2, x, channels)));
}

static void update_running(CallSite *s, int position, Node *batch, double momentum) {
    if (arg_is_none(s, position))
        return;
    Node *old = cast(s, arg_tensor(s, position), batch->dtype);
    Node *fresh = opk(s, OP_MUL, ir_reshape(s->ir, batch, old->sizes), momentum);
    site_write(s, position, op2(s, OP_ADD, opk(s, OP_MUL, old, 1 - momentum), fresh), false);
}

static Node *training_batch_norm(CallSite *s, Node *x, Node *weight, Node *bias) {
    Axes axes = axes_all(x->sizes.rank) & ~2u;
    Node *count = ir_count(s->ir, x, axes);
    if (ir_numel(s->ir, x)->min == 0)
        UNSUPPORTED(s, "the batch may be empty");
    Moments m = moments_of(s, x, axes);
    Node *unbiased = mul(s, m.variance, op2(s, OP_DIV, count, opk(s, OP_SUB, count, 1)));
    update_running(s, 3, m.mean, arg_real(s, 6, 0.1));
    update_running(s, 4, unbiased, arg_real(s, 6, 0.1));
    Node *inverse = inverse_deviation(s, m.variance, arg_real(s, 7, 1e-5));
    /* The weight is constant along a row, so x's gradient can use the sums that make the weight's
     * and the bias's. */
    Node *normal = mul(s, op2(s, OP_SUB, x, m.mean), inverse);
    Node *operands[] = {scale_and_shift(s, ir_detach(s->ir, normal), weight, bias), x, normal,
                        weight ? mul(s, inverse, weight) : inverse};
    Attributes with = {.derivative = normalized_gradient, .position = true, .axes = axes};
    return ir_derived(s->ir, with, 4, operands);
}

/* Marks the overload without the argument `training`. */
enum { NEVER_TRAINS = 1 };

static Node *batch_norm(CallSite *s) {
    Node *x = arg_float(s, 0);
    Dims channels = by_channel(s, x);
    Node *weight = parameter(s, 1, x, channels), *bias = parameter(s, 2, x, channels);
    bool may_train = s->rule->variant != NEVER_TRAINS;
    if (may_train && arg_bool(s, 5, false))
        return narrow(s, training_batch_norm(s, x, weight, bias));
    Moments m = {parameter(s, 3, x, channels), parameter(s, 4, x, channels)};
    if (!m.mean || !m.variance)
        INVALID(s, "it needs running statistics unless it trains");
    Node *inverse = inverse_deviation(s, m.variance, arg_real(s, 6 + may_train, 1e-5));
    return narrow(s, scale_and_shift(s, mul(s, op2(s, OP_SUB, x, m.mean), inverse), weight, bias));
}

/* Each slice of argument 0 along `dim`, scaled to the length that argument 1 gives it. */
static Node *weight_norm(CallSite *s) {
    Node *v = arg_float(s, 0), *length = arg_float(s, 1);
    Axes others = axes_all(v->sizes.rank) & ~(1u << arg_dim(s, 2, v->sizes.rank, 0));
    Node *norm = op1(s, OP_SQRT, ir_reduce(s->ir, OP_ADD, mul(s, v, v), others));
    if (arg_tensor(s, 1)->dtype != arg_tensor(s, 0)->dtype ||
        !dims_equal(&length->sizes, &norm->sizes))
        INVALID(s, "the lengths must have the sizes %s, and the direction's dtype",
                dims_text(s->ir->arena, &norm->sizes));
    site_yield(s, ir_detach(s->ir, norm));
    return narrow(s, mul(s, v, op2(s, OP_DIV, length, norm)));
}

const Rule norm_rules[] = {
    {"layer_norm native_layer_norm", 6, layer_norm},
    {"rms_norm _fused_rms_norm", 4, rms_norm},
    {"native_group_norm", 8, group_norm},
    {"batch_norm native_batch_norm", 9, batch_norm},
    {"_native_batch_norm_legit_no_training", 7, batch_norm, .variant = NEVER_TRAINS},
    {"_weight_norm_interface", 3, weight_norm},
    {0},
};
