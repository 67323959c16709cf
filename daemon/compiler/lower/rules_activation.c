/* Activations. Each is computed in float32 or wider and rounded once, as eager's kernels do. */
#include <math.h>
#include <string.h>

#include "daemon/compiler/lower/rule.h"

static Node *narrow(Site *s, Node *result) {
    return cast(s, result, arg_tensor(s, 0)->dtype);
}

static Node *one_plus_exp_minus(Site *s, Node *x) {
    return kop(s, OP_ADD, 1, op1(s, OP_EXP, op1(s, OP_NEG, x)));
}

static Node *between(Site *s, Node *x, double low, double high) {
    return opk(s, OP_MIN, opk(s, OP_MAX, x, low), high);
}

static Node *relu(Site *s) {
    return narrow(s, opk(s, OP_MAX, widen(s, arg_tensor(s, 0)), 0));
}

static Node *sigmoid(Site *s) {
    DType dtype = site_float(s, arg_tensor(s, 0)->dtype);
    return cast(s, kop(s, OP_DIV, 1, one_plus_exp_minus(s, arg_operand(s, 0, dtype))), dtype);
}

static Node *silu(Site *s) {
    Node *x = arg_float(s, 0);
    return narrow(s, op2(s, OP_DIV, x, one_plus_exp_minus(s, x)));
}

static Node *gelu(Site *s) {
    Node *x = arg_float(s, 0), *curve;
    const char *approximation = arg_word(s, 1, "none");
    if (!strcmp(approximation, "tanh")) {
        Node *cube = op2(s, OP_MUL, op2(s, OP_MUL, x, x), x);
        Node *inner = ir_pointwise(s->p, OP_FMA, cube, like(s, x, 0.044715), x);
        curve = op1(s, OP_TANH, opk(s, OP_MUL, inner, M_SQRT2 * M_2_SQRTPI / 2));
    } else if (!strcmp(approximation, "none")) {
        curve = op1(s, OP_ERF, opk(s, OP_MUL, x, M_SQRT1_2));
    } else {
        INVALID(s, "the approximation must be \"none\" or \"tanh\"");
    }
    return narrow(s, op2(s, OP_MUL, opk(s, OP_MUL, x, 0.5), kop(s, OP_ADD, 1, curve)));
}

static Node *leaky_relu(Site *s) {
    Node *x = arg_float(s, 0);
    return narrow(s, where(s, kop(s, OP_LT, 0, x), x, opk(s, OP_MUL, x, arg_real(s, 1, 0.01))));
}

static Node *elu(Site *s) {
    Node *x = arg_float(s, 0);
    double alpha = arg_real(s, 1, 1), scale = arg_real(s, 2, 1);
    Node *below = op1(s, OP_EXPM1, opk(s, OP_MUL, x, arg_real(s, 3, 1)));
    return narrow(s, where(s, kop(s, OP_LT, 0, x), opk(s, OP_MUL, x, scale),
                           opk(s, OP_MUL, below, alpha * scale)));
}

static Node *hardtanh(Site *s) {
    double low = arg_real(s, 1, -1), high = arg_real(s, 2, 1);
    if (!(low <= high))
        INVALID(s, "the lower bound is above the upper one");
    return narrow(s, between(s, arg_float(s, 0), low, high));
}

static Node *hardsigmoid(Site *s) {
    return narrow(s, opk(s, OP_MUL, between(s, opk(s, OP_ADD, arg_float(s, 0), 3), 0, 6), 1.0 / 6));
}

static Node *hardswish(Site *s) {
    Node *x = arg_float(s, 0), *gate = between(s, opk(s, OP_ADD, x, 3), 0, 6);
    return narrow(s, opk(s, OP_MUL, op2(s, OP_MUL, x, gate), 1.0 / 6));
}

static Node *softplus(Site *s) {
    double beta = arg_real(s, 1, 1);
    Node *x = arg_float(s, 0), *scaled = opk(s, OP_MUL, x, beta);
    Node *soft = opk(s, OP_DIV, op1(s, OP_LOG1P, op1(s, OP_EXP, scaled)), beta);
    return narrow(s, where(s, kop(s, OP_LT, arg_real(s, 2, 20), scaled), x, soft));
}

static Node *mish(Site *s) {
    Node *x = arg_float(s, 0);
    return narrow(s, op2(s, OP_MUL, x, op1(s, OP_TANH, op1(s, OP_LOG1P, op1(s, OP_EXP, x)))));
}

static Node *dropout(Site *s) {
    double probability = arg_real(s, 1, 0.5);
    if (!(probability >= 0 && probability <= 1))
        INVALID(s, "the probability must be between 0 and 1");
    if (arg_bool(s, 2, true) && probability != 0)
        UNSUPPORTED(s, "it draws random numbers");
    return arg_tensor(s, 0);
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
    {"dropout", 3, dropout, .is_view = true},
    {0},
};
