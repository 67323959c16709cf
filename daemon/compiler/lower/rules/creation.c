/* Ops that make, fill, copy and convert tensors. Their arguments for layout, device and memory
 * format are passed over: the stated type says all that those decide. */
#include <math.h>

#include "daemon/compiler/lower/rule.h"

static Node *clone(CallSite *s) {
    return arg_tensor(s, 0);
}

static Node *convert(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    return cast(s, x, arg_dtype(s, 1, x->dtype));
}

static Node *copy(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    return ir_expand(s->ir, arg_as(s, 1, x->dtype), x->sizes);
}

static Node *zero(CallSite *s) {
    return like(s, arg_tensor(s, 0), 0);
}

/* The arguments come in this order: a tensor to take after, sizes, a value, a dtype. */
enum { MODEL = 1, SIZES = 2, VALUE = 4, ONES = 8 };

static Node *filled(CallSite *s) {
    int has = s->rule->variant, position = 0;
    const Node *model = has & MODEL ? arg_tensor(s, position++) : NULL;
    Dims sizes = has & SIZES ? arg_sizes(s, position++) : model ? model->sizes : (Dims){0};
    for (int d = 0; d < sizes.rank; d++)
        if (sizes.at[d]->max < 0)
            INVALID(s, "size %d is negative", d);
    int value = has & VALUE ? position++ : -1;
    DType natural = model                            ? model->dtype
                    : (has & VALUE) && (has & SIZES) ? site_promote(s, value, value)
                                                     : site_float(s, I64);
    DType dtype = arg_dtype(s, position, natural);
    if (has & VALUE)
        return ir_expand(s->ir, arg_as(s, value, dtype), sizes);
    return ir_constant(s->ir, dtype, sizes, number_of(dtype, (has & ONES) != 0));
}

static const Expr *range_length(CallSite *s, int end, bool has_step, bool integers) {
    Layout stated;
    if (site_stated(s, &stated) && stated.sizes.rank == 1)
        return stated.sizes.at[0];
    double step = has_step ? arg_real(s, 2, 1) : 1;
    if (integers && step > 0) {
        const Expr *start = end ? arg_size(s, 0, NULL) : ir_int(s->ir, 0);
        const Expr *length = expr_ceil_div(expr_sub(arg_size(s, end, NULL), start),
                                           ir_int(s->ir, has_step ? arg_int(s, 2, 1) : 1));
        if (length->min >= 0)
            return length;
    }
    double length = ceil((arg_real(s, end, 0) - (end ? arg_real(s, 0, 0) : 0)) / step);
    if (!(length >= 0 && length < 0x1p62))
        INVALID(s, "the step does not lead from the start to the end");
    return ir_int(s->ir, (int64_t)length);
}

/* The variant is how many of start, end and step the overload takes. */
static Node *arange(CallSite *s) {
    int numbers = s->rule->variant;
    bool has_step = numbers == 3 && !arg_is_none(s, 2);
    DType natural = site_promote(s, 0, numbers - 1), dtype = arg_dtype(s, numbers, natural);
    if (dtype_is_float(natural) && !dtype_is_float(dtype))
        UNSUPPORTED(s, "it makes integers from floats");
    DType work = dtype_is_float(natural) ? dtype_widened(dtype) : I64;
    Node *x =
        cast(s, ir_iota(s->ir, DIMS(range_length(s, numbers > 1, has_step, work == I64)), 0), work);
    if (has_step)
        x = mul(s, x, arg_as(s, 2, work));
    return cast(s, numbers > 1 ? op2(s, OP_ADD, x, arg_as(s, 0, work)) : x, dtype);
}

/* Each half counts from its own end, so that both ends are exact. */
static Node *linspace(CallSite *s) {
    Ir *ir = s->ir;
    DType dtype = arg_dtype(s, 3, site_float(s, I64));
    const Expr *count = arg_size(s, 2, NULL), *one = ir_int(ir, 1), *last = expr_sub(count, one);
    if (!dtype_is_float(dtype) || count->min < 0)
        UNSUPPORTED(s, "it makes integers, or its count may be negative");
    Node *start = widen(s, arg_as(s, 0, dtype)), *end = widen(s, arg_as(s, 1, dtype));
    Node *gaps = cast(s, ir_size(ir, expr_max(last, one)), start->dtype);
    Node *step = op2(s, OP_DIV, op2(s, OP_SUB, end, start), gaps), *i = ir_iota(ir, DIMS(count), 0);
    Node *is_early = op2(s, OP_LT, i, ir_size(ir, expr_max(expr_over(count, 2), one)));
    Node *steps = cast(s, where(s, is_early, i, op2(s, OP_SUB, i, ir_size(ir, last))), step->dtype);
    return cast(s, ir_pointwise(ir, OP_FMA, step, steps, where(s, is_early, start, end)), dtype);
}

/* The variant is how many sizes the overload takes. */
static Node *eye(CallSite *s) {
    Dims sizes = DIMS(arg_size(s, 0, NULL), arg_size(s, s->rule->variant - 1, NULL));
    if (sizes.at[0]->min < 0 || sizes.at[1]->min < 0)
        INVALID(s, "a size may be negative");
    Node *diagonal = op2(s, OP_EQ, ir_iota(s->ir, sizes, 0), ir_iota(s->ir, sizes, 1));
    return cast(s, diagonal, arg_dtype(s, s->rule->variant, site_float(s, I64)));
}

const Rule creation_rules[] = {
    {"clone lift_fresh_copy", 2, clone},
    {"_to_copy", 7, convert},
    {"copy", 3, copy},
    {"fill.Scalar fill.Tensor", 2, copy},
    {"zero", 1, zero},
    {"full", 6, filled, .variant = SIZES | VALUE},
    {"zeros empty.memory_format", 6, filled, .variant = SIZES},
    {"ones", 5, filled, .variant = SIZES | ONES},
    {"scalar_tensor", 5, filled, .variant = VALUE},
    {"full_like", 7, filled, .variant = MODEL | VALUE},
    {"zeros_like empty_like", 6, filled, .variant = MODEL},
    {"ones_like", 6, filled, .variant = MODEL | ONES},
    {"new_full", 7, filled, .variant = MODEL | SIZES | VALUE},
    {"new_zeros new_empty", 6, filled, .variant = MODEL | SIZES},
    {"new_ones", 6, filled, .variant = MODEL | SIZES | ONES},
    {"arange", 5, arange, .variant = 1},
    {"arange.start", 6, arange, .variant = 2},
    {"arange.start_step", 7, arange, .variant = 3},
    {"linspace", 7, linspace},
    {"eye", 5, eye, .variant = 1},
    {"eye.m", 6, eye, .variant = 2},
    {0},
};
