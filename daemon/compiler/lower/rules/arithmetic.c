/* Elementwise arithmetic, comparisons and logic. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "daemon/compiler/lower/permutation.h"
#include "daemon/compiler/lower/rule.h"

static Node *float_function(CallSite *s) {
    DType dtype = site_float(s, arg_tensor(s, 0)->dtype);
    return cast(s, op1(s, s->rule->op, arg_operand(s, 0, dtype)), dtype);
}

static Node *reciprocal(CallSite *s) {
    DType dtype = site_float(s, arg_tensor(s, 0)->dtype);
    return cast(s, kop(s, OP_DIV, 1, arg_operand(s, 0, dtype)), dtype);
}

static Node *unary(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    return cast(s, op1(s, s->rule->op, widen(s, x)), x->dtype);
}

static Node *rounding(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    return dtype_info(x->dtype)->kind == KIND_INTEGER ? x : unary(s);
}

static Node *sign(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    return x->dtype == BOOL ? x : cast(s, ir_sign(s->ir, widen(s, x)), x->dtype);
}

static Node *binary(CallSite *s) {
    DType dtype = site_promote(s, 0, 1);
    return cast(s, op2(s, s->rule->op, arg_operand(s, 0, dtype), arg_operand(s, 1, dtype)), dtype);
}

static Node *float_binary(CallSite *s) {
    DType dtype = site_float(s, site_promote(s, 0, 1));
    return cast(s, op2(s, s->rule->op, arg_operand(s, 0, dtype), arg_operand(s, 1, dtype)), dtype);
}

/* a + b * c, in one rounding as eager's kernels have it. */
static Node *multiply_add(CallSite *s, Node *a, Node *b, Node *c) {
    return dtype_is_float(a->dtype) ? ir_pointwise(s->ir, OP_FMA, b, c, a)
                                    : op2(s, OP_ADD, a, mul(s, b, c));
}

enum { REVERSED = 1, NEGATED = 2 };

static Node *add_or_subtract(CallSite *s) {
    DType dtype = site_promote(s, 0, 1);
    int first = s->rule->variant == REVERSED;
    Node *a = arg_operand(s, first, dtype), *b = arg_operand(s, !first, dtype);
    if (!arg_is_symbolic(s, 2) && arg_real(s, 2, 1) == 1)
        return cast(s, op2(s, s->rule->op, a, b), dtype);
    Node *alpha = arg_operand(s, 2, dtype);
    return cast(s, multiply_add(s, a, b, s->rule->op == OP_SUB ? op1(s, OP_NEG, alpha) : alpha),
                dtype);
}

static Node *add_scaled(CallSite *s) {
    DType dtype = site_promote(s, 0, 2);
    if (s->rule->op == OP_DIV && !dtype_is_float(dtype))
        INVALID(s, "it does not take integers");
    Node *term = op2(s, s->rule->op, arg_operand(s, 1, dtype), arg_operand(s, 2, dtype));
    Node *scale = arg_is_none(s, 3) ? like(s, term, 1) : arg_operand(s, 3, dtype);
    return cast(s, multiply_add(s, arg_operand(s, 0, dtype), term, scale), dtype);
}

static Node *lerp(CallSite *s) {
    DType dtype = site_promote(s, 0, 2);
    Node *a = cast(s, arg_float(s, 0), dtype_widened(dtype)), *b = arg_operand(s, 1, dtype);
    Node *weight = arg_operand(s, 2, dtype), *gap = op2(s, OP_SUB, b, a);
    /* From the nearer end, so that both ends are exact. */
    Node *from_a = multiply_add(s, a, weight, gap);
    Node *from_b = multiply_add(s, b, opk(s, OP_SUB, weight, 1), gap);
    return cast(s, where(s, opk(s, OP_LT, op1(s, OP_ABS, weight), 0.5), from_a, from_b), dtype);
}

/* Whether C's remainder has the wrong sign for Python's. */
static Node *needs_borrow(CallSite *s, Node *rest, Node *divisor) {
    Node *signs_differ = op2(s, OP_NE, opk(s, OP_LT, rest, 0), opk(s, OP_LT, divisor, 0));
    return op2(s, OP_AND, opk(s, OP_NE, rest, 0), signs_differ);
}

static Node *python_remainder(CallSite *s) {
    DType dtype = site_promote(s, 0, 1);
    Node *b = widen(s, arg_as(s, 1, dtype));
    Node *rest = op2(s, OP_FMOD, widen(s, arg_as(s, 0, dtype)), b);
    return cast(s, where(s, needs_borrow(s, rest, b), op2(s, OP_ADD, rest, b), rest), dtype);
}

static Node *c_remainder(CallSite *s) {
    DType dtype = site_promote(s, 0, 1);
    Node *a = widen(s, arg_as(s, 0, dtype));
    return cast(s, op2(s, OP_FMOD, a, widen(s, arg_as(s, 1, dtype))), dtype);
}

/* For floats this is Python's: exact, where the floor of a rounded quotient would not be. */
static Node *floored_quotient(CallSite *s, Node *a, Node *b) {
    Node *rest = op2(s, OP_FMOD, a, b), *plain = op2(s, OP_DIV, a, b);
    Node *borrow = cast(s, needs_borrow(s, rest, b), a->dtype);
    if (!dtype_is_float(a->dtype))
        return op2(s, OP_SUB, plain, borrow);
    Node *near = op2(s, OP_SUB, op2(s, OP_DIV, op2(s, OP_SUB, a, rest), b), borrow);
    Node *low = op1(s, OP_FLOOR, near);
    Node *whole =
        where(s, kop(s, OP_LT, 0.5, op2(s, OP_SUB, near, low)), opk(s, OP_ADD, low, 1), low);
    whole = where(s, opk(s, OP_EQ, near, 0), kop(s, OP_COPYSIGN, 0, plain), whole);
    return ir_detach(s->ir, where(s, opk(s, OP_EQ, b, 0), plain, whole));
}

enum { FLOORED = 1 };

static Node *divide(CallSite *s) {
    const char *mode = s->rule->variant == FLOORED ? "floor" : arg_word(s, 2, NULL);
    DType dtype = mode ? site_promote(s, 0, 1) : site_float(s, site_promote(s, 0, 1));
    Node *a = arg_operand(s, 0, dtype), *b = arg_operand(s, 1, dtype);
    bool is_natural = permutation_is(a) && b->op == OP_CONSTANT && b->with.constant.integer > 0;
    if (mode && !strcmp(mode, "floor"))
        return is_natural ? op2(s, OP_DIV, a, b) : cast(s, floored_quotient(s, a, b), dtype);
    if (mode && strcmp(mode, "trunc") != 0)
        INVALID(s, "the rounding mode must be \"floor\", \"trunc\" or none");
    if (!dtype_is_float(dtype))
        return op2(s, OP_DIV, a, b);
    /* CUDA's kernel multiplies by the reciprocal of a number. */
    Node *quotient =
        arg_is_tensor(s, 1) || mode ? op2(s, OP_DIV, a, b) : mul(s, a, kop(s, OP_DIV, 1, b));
    quotient = cast(s, quotient, dtype);
    return mode ? cast(s, op1(s, OP_TRUNC, widen(s, quotient)), dtype) : quotient;
}

static Node *small_power(CallSite *s, Node *x, double exponent) {
    if (exponent == 0 || exponent == 1)
        return exponent == 0 ? like(s, x, 1) : x;
    if (exponent == 2 || exponent == 3)
        return mul(s, small_power(s, x, exponent - 1), x);
    if (!dtype_is_float(x->dtype))
        return NULL;
    if (exponent == -1 || exponent == -2)
        return kop(s, OP_DIV, 1, small_power(s, x, -exponent));
    return fabs(exponent) == 0.5 ? op1(s, exponent > 0 ? OP_SQRT : OP_RSQRT, x) : NULL;
}

static Node *number_power(CallSite *s, Node *x, double exponent) {
    Node *y = small_power(s, x, exponent);
    if (!y || exponent == 0 || !dtype_is_float(x->dtype))
        return y;
    Node *lower = small_power(s, x, exponent - 1);
    lower = lower ? lower : opk(s, OP_POW, x, exponent - 1);
    return site_slope(s, y, x, opk(s, OP_MUL, lower, exponent), NULL);
}

static Node *power(CallSite *s) {
    DType dtype = site_promote(s, 0, 1);
    Node *x = arg_operand(s, 0, dtype), *exponent = arg_operand(s, 1, dtype), *result = NULL;
    if (!arg_is_tensor(s, 1) && exponent->op == OP_CONSTANT) {
        if (!dtype_is_float(dtype) && arg_real(s, 1, 0) < 0)
            INVALID(s, "an integer cannot be raised to a negative integer");
        result = number_power(s, x, arg_real(s, 1, 0));
    }
    return cast(s, result ? result : op2(s, OP_POW, x, exponent), dtype);
}

/* `op` is MAX where argument 1 is a lower bound. At a bound, x gets the whole gradient. */
static Node *clamp(CallSite *s) {
    DType dtype = site_promote(s, 0, 2);
    Node *x = arg_operand(s, 0, dtype), *y = x, *free = NULL;
    int high_at = s->rule->op == OP_MAX ? 2 : 1;
    Node *low = high_at == 1 || arg_is_none(s, 1) ? NULL : arg_operand(s, 1, dtype);
    Node *high = arg_is_none(s, high_at) ? NULL : arg_operand(s, high_at, dtype);
    if (!low && !high)
        INVALID(s, "it needs a bound");
    if (low) {
        y = op2(s, OP_MAX, y, low);
        free = op2(s, OP_LE, low, x);
    }
    if (high) {
        y = op2(s, OP_MIN, y, high);
        free = low ? op2(s, OP_AND, free, op2(s, OP_LE, x, high)) : op2(s, OP_LE, x, high);
    }
    if (!s->lineage)
        return cast(s, y, dtype);
    y = site_slope(s, y, x, NULL, free);
    if (low) {
        Node *under = op2(s, OP_LT, x, low);
        y = ir_slope(s->ir, y, low, NULL,
                     high ? op2(s, OP_AND, under, op2(s, OP_LT, low, high)) : under);
    }
    if (high) {
        Node *over = op2(s, OP_LT, high, x);
        y = ir_slope(s->ir, y, high, NULL,
                     low ? op2(s, OP_OR, over, op2(s, OP_LT, high, low)) : over);
    }
    return cast(s, y, dtype);
}

/* Here a number is first rounded to the tensor's dtype. */
static Node *compare(CallSite *s) {
    DType dtype = site_promote(s, 0, 1);
    Node *a = widen(s, arg_as(s, 0, dtype)), *b = widen(s, arg_as(s, 1, dtype));
    return s->rule->variant == REVERSED ? op2(s, s->rule->op, b, a) : op2(s, s->rule->op, a, b);
}

static Node *logical(CallSite *s) {
    Node *a = cast(s, arg_tensor(s, 0), BOOL);
    return s->rule->variant == NEGATED ? opk(s, OP_XOR, a, 1)
                                       : op2(s, s->rule->op, a, cast(s, arg_tensor(s, 1), BOOL));
}

static Node *bitwise_not(CallSite *s) {
    return opk(s, OP_XOR, arg_tensor(s, 0), -1);
}

static Node *is_nan(CallSite *s) {
    Node *x = widen(s, arg_tensor(s, 0));
    return op2(s, OP_NE, x, x);
}

static Node *is_infinite(CallSite *s) {
    Node *x = cast(s, arg_tensor(s, 0), dtype_widened(site_float(s, arg_tensor(s, 0)->dtype)));
    return opk(s, OP_EQ, op1(s, OP_ABS, x), INFINITY);
}

/* The variant is the sign. */
static Node *is_that_infinity(CallSite *s) {
    return opk(s, OP_EQ, arg_operand(s, 0, site_float(s, arg_tensor(s, 0)->dtype)),
               s->rule->variant * (double)INFINITY);
}

static Node *nan_to_num(CallSite *s) {
    static const double largest[DTYPE_COUNT] = {
        [F16] = 65504, [BF16] = 0x1.fep127, [F32] = FLT_MAX, [F64] = DBL_MAX};
    DType dtype = arg_tensor(s, 0)->dtype;
    if (!dtype_is_float(dtype))
        return arg_tensor(s, 0);
    Node *x = arg_float(s, 0), *y = where(s, op2(s, OP_NE, x, x), arg_number(s, 1, x, 0), x);
    y = where(s, opk(s, OP_EQ, x, INFINITY), arg_number(s, 2, x, largest[dtype]), y);
    return cast(s, where(s, opk(s, OP_EQ, x, -INFINITY), arg_number(s, 3, x, -largest[dtype]), y),
                dtype);
}

/* x * log(y), which is 0 where x is, unless y is NaN. */
static Node *x_log_y(CallSite *s) {
    DType dtype = site_float(s, site_promote(s, 0, 1));
    Node *x = arg_operand(s, 0, dtype), *y = arg_operand(s, 1, dtype), *log = op1(s, OP_LOG, y);
    Node *vanishes = op2(s, OP_AND, opk(s, OP_EQ, x, 0), op2(s, OP_EQ, y, y));
    Node *result = where(s, vanishes, like(s, x, 0), mul(s, x, log));
    Node *is_flat = op2(s, OP_AND, vanishes, opk(s, OP_LE, y, 0));
    result = site_slope(s, result, x, log, opk(s, OP_XOR, is_flat, 1));
    return cast(s, s->lineage ? ir_slope(s->ir, result, y, op2(s, OP_DIV, x, y), NULL) : result,
                dtype);
}

static Node *fraction(CallSite *s) {
    Node *x = arg_float(s, 0);
    return cast(s, op2(s, OP_SUB, x, op1(s, OP_TRUNC, x)), arg_tensor(s, 0)->dtype);
}

static Node *convert_angle(CallSite *s) {
    DType dtype = site_float(s, arg_tensor(s, 0)->dtype);
    return cast(s,
                opk(s, OP_MUL, arg_operand(s, 0, dtype),
                    s->rule->variant == REVERSED ? 180 / M_PI : M_PI / 180),
                dtype);
}

static Node *condition(CallSite *s, int position) {
    Node *x = arg_tensor(s, position);
    if (x->dtype != BOOL)
        INVALID(s, "argument %d must be a tensor of bool", position);
    return x;
}

static Node *choose(CallSite *s) {
    DType dtype = site_promote(s, 1, 2);
    return where(s, condition(s, 0), arg_as(s, 1, dtype), arg_as(s, 2, dtype));
}

static Node *masked_fill(CallSite *s) {
    Node *x = arg_tensor(s, 0), *fill = arg_as(s, 2, x->dtype);
    if (fill->op == OP_CONSTANT && dtype_is_float(x->dtype) && isinf(fill->with.constant.real) &&
        !arg_is_tensor(s, 2) && !isinf(arg_real(s, 2, 0)))
        INVALID(s, "the value overflows %s", dtype_info(x->dtype)->name);
    return where(s, condition(s, 1), fill, x);
}

const Rule arithmetic_rules[] = {
    {"add.Tensor add.Scalar", 3, add_or_subtract, OP_ADD},
    {"sub.Tensor sub.Scalar", 3, add_or_subtract, OP_SUB},
    {"rsub.Tensor rsub.Scalar", 3, add_or_subtract, OP_SUB, REVERSED},
    {"mul.Tensor mul.Scalar", 2, binary, OP_MUL},
    {"div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", 3, divide},
    {"floor_divide floor_divide.Scalar", 2, divide, .variant = FLOORED},
    {"remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", 2, python_remainder},
    {"fmod.Tensor fmod.Scalar", 2, c_remainder},
    {"pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", 2, power},
    {"addcmul", 4, add_scaled, OP_MUL},
    {"addcdiv", 4, add_scaled, OP_DIV},
    {"lerp.Scalar lerp.Tensor", 3, lerp},
    {"maximum", 2, binary, OP_MAX},
    {"minimum", 2, binary, OP_MIN},
    {"clamp clamp.Tensor", 3, clamp, OP_MAX},
    {"clamp_min clamp_min.Tensor", 2, clamp, OP_MAX},
    {"clamp_max clamp_max.Tensor", 2, clamp, OP_MIN},
    {"atan2", 2, float_binary, OP_ATAN2},
    {"copysign.Tensor copysign.Scalar", 2, float_binary, OP_COPYSIGN},
    {"xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", 2, x_log_y},
    {"neg", 1, unary, OP_NEG},
    {"abs", 1, unary, OP_ABS},
    {"sign sgn", 1, sign},
    {"reciprocal", 1, reciprocal},
    {"floor", 1, rounding, OP_FLOOR},
    {"ceil", 1, rounding, OP_CEIL},
    {"trunc", 1, rounding, OP_TRUNC},
    {"round", 1, rounding, OP_ROUND},
    {"sqrt", 1, float_function, OP_SQRT},
    {"rsqrt", 1, float_function, OP_RSQRT},
    {"exp", 1, float_function, OP_EXP},
    {"exp2", 1, float_function, OP_EXP2},
    {"expm1", 1, float_function, OP_EXPM1},
    {"log", 1, float_function, OP_LOG},
    {"log2", 1, float_function, OP_LOG2},
    {"log10", 1, float_function, OP_LOG10},
    {"log1p", 1, float_function, OP_LOG1P},
    {"sin", 1, float_function, OP_SIN},
    {"cos", 1, float_function, OP_COS},
    {"tan", 1, float_function, OP_TAN},
    {"asin", 1, float_function, OP_ASIN},
    {"acos", 1, float_function, OP_ACOS},
    {"atan", 1, float_function, OP_ATAN},
    {"sinh", 1, float_function, OP_SINH},
    {"cosh", 1, float_function, OP_COSH},
    {"tanh", 1, float_function, OP_TANH},
    {"asinh", 1, float_function, OP_ASINH},
    {"acosh", 1, float_function, OP_ACOSH},
    {"atanh", 1, float_function, OP_ATANH},
    {"erf", 1, float_function, OP_ERF},
    {"erfc", 1, float_function, OP_ERFC},
    {"eq.Tensor eq.Scalar", 2, compare, OP_EQ},
    {"ne.Tensor ne.Scalar", 2, compare, OP_NE},
    {"lt.Tensor lt.Scalar", 2, compare, OP_LT},
    {"le.Tensor le.Scalar", 2, compare, OP_LE},
    {"gt.Tensor gt.Scalar", 2, compare, OP_LT, REVERSED},
    {"ge.Tensor ge.Scalar", 2, compare, OP_LE, REVERSED},
    {"isnan", 1, is_nan},
    {"isinf", 1, is_infinite},
    {"isposinf", 1, is_that_infinity, .variant = 1},
    {"isneginf", 1, is_that_infinity, .variant = -1},
    {"nan_to_num", 4, nan_to_num},
    {"frac", 1, fraction},
    {"deg2rad", 1, convert_angle},
    {"rad2deg", 1, convert_angle, .variant = REVERSED},
    {"logical_not", 1, logical, .variant = NEGATED},
    {"logical_and", 2, logical, OP_AND},
    {"logical_or", 2, logical, OP_OR},
    {"logical_xor", 2, logical, OP_XOR},
    {"bitwise_not", 1, bitwise_not},
    {"bitwise_and.Tensor bitwise_and.Scalar", 2, binary, OP_AND},
    {"bitwise_or.Tensor bitwise_or.Scalar", 2, binary, OP_OR},
    {"bitwise_xor.Tensor bitwise_xor.Scalar", 2, binary, OP_XOR},
    {"bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor "
     "__lshift__.Scalar",
     2, binary, OP_SHIFT_LEFT},
    {"bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor "
     "__rshift__.Scalar",
     2, binary, OP_SHIFT_RIGHT},
    {"where.self", 3, choose},
    {"masked_fill.Scalar masked_fill.Tensor", 3, masked_fill},
    {0},
};
