/* What a scalar's last few ops show of its value. Quantized weights are small integers, which need
 * neither rounding nor the slow conversion to a float. */
#include <math.h>

#include "daemon/compiler/emit/emitter.h"

enum { MAX_DEPTH = 8, LARGEST = 1 << 16 };

static const int64_t unknown = INT64_MAX;

/* The largest up to which the type holds every integer, as far as it matters here. */
static int64_t exact_range(DType dtype) {
    const DTypeInfo *info = dtype_info(dtype);
    return info->fraction_bits ? 2 << info->fraction_bits
           : info->bytes > 2   ? LARGEST
                               : info->max + (info->min < 0);
}

static int64_t of_constant(const Scalar *scalar) {
    double value =
        dtype_is_float(scalar->dtype) ? scalar->constant.real : (double)scalar->constant.integer;
    return fabs(value) <= LARGEST && value == trunc(value) ? (int64_t)fabs(value) : unknown;
}

static int64_t bound(const Scalar *scalar, int depth);

static int64_t of_operation(const Scalar *scalar, int depth) {
    const Scalar *a = scalar->operands[0], *b = scalar->operands[1];
    if (scalar->op == OP_AND && b->kind == SCALAR_CONSTANT && b->constant.integer >= 0)
        return of_constant(b);
    if (scalar->op == OP_CAST) /* an unsigned type wraps a negative number round */
        return dtype_info(scalar->dtype)->min == 0 && !dtype_is_float(scalar->dtype)
                   ? unknown
                   : bound(a, depth);
    if ((scalar->op != OP_ADD && scalar->op != OP_SUB) || scalar->dtype == U8)
        return unknown;
    int64_t first = bound(a, depth), second = bound(b, depth);
    return first == unknown || second == unknown ? unknown : first + second;
}

static int64_t bound(const Scalar *scalar, int depth) {
    int64_t range = exact_range(scalar->dtype);
    int64_t found = scalar->kind == SCALAR_CONSTANT ? of_constant(scalar)
                    : scalar->kind == SCALAR_OP && depth < MAX_DEPTH
                        ? of_operation(scalar, depth + 1)
                        : unknown;
    bool is_short_integer = !dtype_is_float(scalar->dtype) && dtype_info(scalar->dtype)->bytes <= 2;
    return found <= range ? found : is_short_integer ? range : unknown;
}

int64_t scalar_integer_bound(const Scalar *scalar) {
    return bound(scalar, 0);
}

bool scalar_is_exact_in(const Scalar *scalar, DType dtype) {
    bool keeps = scalar->kind == SCALAR_OP && (scalar->op == OP_NEG || scalar->op == OP_ABS);
    const Scalar *x = keeps ? scalar->operands[0] : scalar;
    DType from = x->kind == SCALAR_OP && x->op == OP_CAST ? x->operands[0]->dtype : NO_DTYPE;
    return from == dtype || (dtype_is_float8(from) && !dtype_is_float8(dtype)) ||
           scalar_integer_bound(x) <= exact_range(dtype);
}
