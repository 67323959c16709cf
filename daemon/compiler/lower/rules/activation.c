/* Activations. Each is computed in float32 or wider and rounded once, as eager's kernels do. */
#include <math.h>
#include <string.h>

#include "daemon/compiler/lower/rule.h"

static Node *narrow(CallSite *s, Node *result) {
    return cast(s, result, arg_tensor(s, 0)->dtype);
}

Node *formula_exp(const CallSite *s, Node *x, DType ends_in) {
    return op1(s, x->dtype == F32 && dtype_info(ends_in)->bytes == 2 ? OP_QUICK_EXP : OP_EXP, x);
}

static Node *one_plus_exp_minus(const CallSite *s, Node *x) {
    return kop(s, OP_ADD, 1, op1(s, OP_EXP, op1(s, OP_NEG, x)));
}

static Node *between(CallSite *s, Node *x, double low, double high) {
    return opk(s, OP_MIN, opk(s, OP_MAX, x, low), high);
}

static bool is_short(CallSite *s) {
    DType dtype = arg_tensor(s, 0)->dtype;
    return dtype == F16 || dtype == BF16;
}

static Node *logistic(const CallSite *s, Node *x, bool ends_short) {
    return ends_short ? op1(s, OP_QUICK_LOGISTIC, x) : kop(s, OP_DIV, 1, one_plus_exp_minus(s, x));
}

static Node *is_inside(CallSite *s, Node *x, double low, double high) {
    return op2(s, OP_AND, kop(s, OP_LT, low, x), opk(s, OP_LT, x, high));
}

/* Like sigmoid, it is differentiated from its result, which the next layer keeps anyway. But a
 * norm's gradient reads the norm's input, from which the sign follows without a further read. */
static Node *relu(CallSite *s) {
    Node *x = arg_tensor(s, 0), *y = narrow(s, opk(s, OP_MAX, widen(s, x), 0));
    Node *closed = opk(s, OP_LE, widen(s, formula_is_norm(x) ? x : y), 0);
    return site_slope(s, y, x, NULL, opk(s, OP_XOR, closed, 1));
}

static Node *sigmoid(CallSite *s) {
    DType dtype = site_float(s, arg_tensor(s, 0)->dtype);
    Node *x = arg_operand(s, 0, dtype), *y = cast(s, logistic(s, x, is_short(s)), dtype),
         *wide = widen(s, y);
    return site_slope(s, y, x, mul(s, kop(s, OP_SUB, 1, wide), wide), NULL);
}

static Node *silu(CallSite *s) {
    Node *x = arg_float(s, 0), *gate = logistic(s, x, is_short(s));
    Node *slope = mul(s, gate, kop(s, OP_ADD, 1, mul(s, x, kop(s, OP_SUB, 1, gate))));
    Node *y = is_short(s) ? mul(s, x, gate) : op2(s, OP_DIV, x, one_plus_exp_minus(s, x));
    return narrow(s, site_slope(s, y, x, slope, NULL));
}

static Node *gelu(CallSite *s) {
    const double beta = M_SQRT2 * M_2_SQRTPI / 2, kappa = 0.044715;
    Node *x = arg_float(s, 0), *square = mul(s, x, x), *curve, *half_rise;
    const char *approximation = arg_word(s, 1, "none");
    if (!strcmp(approximation, "tanh")) {
        Node *inner = ir_pointwise(s->ir, OP_FMA, mul(s, square, x), like(s, x, kappa), x);
        curve = is_short(s) ? ir_pointwise(s->ir, OP_FMA,
                                           logistic(s, opk(s, OP_MUL, inner, 2 * beta), true),
                                           like(s, x, 2), like(s, x, -1))
                            : op1(s, OP_TANH, opk(s, OP_MUL, inner, beta));
        half_rise = mul(s, kop(s, OP_SUB, 1, mul(s, curve, curve)),
                        opk(s, OP_ADD, opk(s, OP_MUL, square, 1.5 * beta * kappa), beta / 2));
    } else if (!strcmp(approximation, "none")) {
        DType dtype = arg_tensor(s, 0)->dtype;
        curve = op1(s, dtype == x->dtype ? OP_ERF : OP_QUICK_ERF, opk(s, OP_MUL, x, M_SQRT1_2));
        half_rise = opk(s, OP_MUL, formula_exp(s, opk(s, OP_MUL, square, -0.5), dtype), beta / 2);
    } else {
        INVALID(s, "the approximation must be \"none\" or \"tanh\"");
    }
    Node *twice = kop(s, OP_ADD, 1, curve), *y = mul(s, opk(s, OP_MUL, x, 0.5), twice);
    Node *slope = ir_pointwise(s->ir, OP_FMA, x, half_rise, opk(s, OP_MUL, twice, 0.5));
    return narrow(s, site_slope(s, y, x, slope, NULL));
}

static Node *leaky_relu(CallSite *s) {
    Node *x = arg_float(s, 0);
    return narrow(s, where(s, kop(s, OP_LT, 0, x), x, mul(s, x, arg_number(s, 1, x, 0.01))));
}

static Node *elu(CallSite *s) {
    Node *x = arg_float(s, 0), *above = kop(s, OP_LT, 0, x);
    double alpha = arg_real(s, 1, 1), scale = arg_real(s, 2, 1), rate = arg_real(s, 3, 1);
    Node *scaled = opk(s, OP_MUL, x, rate);
    Node *y = where(s, above, opk(s, OP_MUL, x, scale),
                    opk(s, OP_MUL, op1(s, OP_EXPM1, scaled), alpha * scale));
    Node *slope =
        where(s, opk(s, OP_LE, x, 0), opk(s, OP_MUL, op1(s, OP_EXP, scaled), rate * alpha * scale),
              like(s, x, scale));
    return narrow(s, site_slope(s, y, x, slope, NULL));
}

static Node *hardtanh(CallSite *s) {
    double low = arg_real(s, 1, -1), high = arg_real(s, 2, 1);
    if (!(low <= high))
        INVALID(s, "the lower bound is above the upper one");
    Node *x = arg_float(s, 0),
         *outside = op2(s, OP_OR, opk(s, OP_LE, x, low), kop(s, OP_LE, high, x));
    return narrow(s, site_slope(s, between(s, x, low, high), x, NULL, opk(s, OP_XOR, outside, 1)));
}

static Node *hardsigmoid(CallSite *s) {
    Node *x = arg_float(s, 0), *y = opk(s, OP_MUL, between(s, opk(s, OP_ADD, x, 3), 0, 6), 1.0 / 6);
    return narrow(s, site_slope(s, y, x, like(s, x, 1.0 / 6), is_inside(s, x, -3, 3)));
}

static Node *hardswish(CallSite *s) {
    Node *x = arg_float(s, 0), *gate = between(s, opk(s, OP_ADD, x, 3), 0, 6);
    Node *slope = where(s, opk(s, OP_LT, x, 3), opk(s, OP_ADD, opk(s, OP_MUL, x, 1.0 / 3), 0.5),
                        like(s, x, 1));
    Node *y = opk(s, OP_MUL, mul(s, x, gate), 1.0 / 6);
    return narrow(s, site_slope(s, y, x, slope, opk(s, OP_XOR, opk(s, OP_LE, x, -3), 1)));
}

static Node *softplus(CallSite *s) {
    double beta = arg_real(s, 1, 1);
    Node *x = arg_float(s, 0), *scaled = opk(s, OP_MUL, x, beta), *exp = op1(s, OP_EXP, scaled);
    Node *linear = kop(s, OP_LT, arg_real(s, 2, 20), scaled);
    Node *y = where(s, linear, x, opk(s, OP_DIV, op1(s, OP_LOG1P, exp), beta));
    Node *slope = where(s, linear, like(s, x, 1), op2(s, OP_DIV, exp, opk(s, OP_ADD, exp, 1)));
    return narrow(s, site_slope(s, y, x, slope, NULL));
}

static Node *mish(CallSite *s) {
    Node *x = arg_float(s, 0), *gate = op1(s, OP_TANH, op1(s, OP_LOG1P, op1(s, OP_EXP, x)));
    Node *rise = mul(s, mul(s, x, logistic(s, x, false)), kop(s, OP_SUB, 1, mul(s, gate, gate)));
    return narrow(s, site_slope(s, mul(s, x, gate), x, op2(s, OP_ADD, gate, rise), NULL));
}

static Node *threshold(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    Node *cut = op2(s, OP_LE, widen(s, x), widen(s, arg_as(s, 1, x->dtype)));
    return where(s, cut, arg_as(s, 2, x->dtype), x);
}

/* Eager rounds the bound to the input's dtype. */
static Node *hardshrink(CallSite *s) {
    Node *x = arg_float(s, 0), *bound = widen(s, arg_number(s, 1, arg_tensor(s, 0), 0.5));
    return narrow(s, where(s, op2(s, OP_LE, op1(s, OP_ABS, x), bound), like(s, x, 0), x));
}

static Node *prelu(CallSite *s) {
    Node *x = arg_float(s, 0);
    return narrow(s, where(s, kop(s, OP_LT, 0, x), x, mul(s, x, arg_as(s, 1, x->dtype))));
}

static Node *glu(CallSite *s) {
    Node *x = arg_float(s, 0);
    int dim = arg_dim(s, 1, x->sizes.rank, -1);
    if (!x->sizes.rank || !expr_is_multiple(x->sizes.at[dim], 2))
        INVALID(s, "the dimension's size must be even");
    const Expr *half = expr_over(x->sizes.at[dim], 2), *one = ir_int(s->ir, 1);
    Node *b = ir_slice(s->ir, x, dim, half, half, one), *gate = logistic(s, b, is_short(s));
    gate = site_slope(s, gate, b, mul(s, kop(s, OP_SUB, 1, gate), gate), NULL);
    return narrow(s, mul(s, ir_slice(s->ir, x, dim, ir_int(s->ir, 0), half, one), gate));
}

Node *formula_log_sigmoid(const CallSite *s, Node *x) {
    Node *tail = op1(s, OP_LOG1P, op1(s, OP_EXP, op1(s, OP_NEG, op1(s, OP_ABS, x))));
    Node *y = op2(s, OP_SUB, opk(s, OP_MIN, x, 0), tail);
    return site_slope(s, y, x, logistic(s, op1(s, OP_NEG, x), false), NULL);
}

static Node *log_sigmoid(CallSite *s) {
    return narrow(s, formula_log_sigmoid(s, arg_float(s, 0)));
}

const Rule activation_rules[] = {
    {"relu", 1, relu},
    {"sigmoid", 1, sigmoid},
    {"silu", 1, silu},
    {"gelu", 2, gelu},
    {"leaky_relu", 2, leaky_relu},
    {"elu", 4, elu},
    {"hardtanh", 3, hardtanh},
    {"hardsigmoid", 1, hardsigmoid},
    {"hardswish", 1, hardswish},
    {"softplus", 3, softplus},
    {"mish", 1, mish},
    {"threshold", 3, threshold},
    {"hardshrink", 2, hardshrink},
    {"_prelu_kernel", 2, prelu},
    {"glu", 2, glu},
    {"log_sigmoid", 1, log_sigmoid},
    {0},
};
