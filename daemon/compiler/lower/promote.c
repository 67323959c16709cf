/* PyTorch's type promotion, and numbers that stand in for tensors. */
#include <inttypes.h>
#include <math.h>

#include "daemon/compiler/lower/rule.h"

DType dtype_promote(DType a, DType b) {
    DType low = a < b ? a : b, high = a < b ? b : a;
    return low == U8 && high == I8 ? I16 : low == F16 && high == BF16 ? F32 : high;
}

DType site_float(const CallSite *s, DType dtype) {
    DType otherwise = (DType)s->ir->session->graph->default_float;
    return dtype_is_float(dtype) ? dtype : otherwise ? otherwise : F32;
}

static const Item *number_at(const CallSite *s, int position) {
    const Arg *arg = arg_is_none(s, position) ? NULL : s->call->args[position];
    if (!arg || arg->is_list || arg->items[0]->kind_case == GCD__ITEM__KIND_WORD ||
        arg->items[0]->kind_case == GCD__ITEM__KIND_DTYPE)
        INVALID(s, "argument %d must be a tensor or a number", position);
    return arg->items[0];
}

/* A weaker operand counts only if it is of a higher kind. */
static DType outrank(DType strong, DType weak) {
    bool counts = !strong || dtype_info(weak)->kind > dtype_info(strong)->kind;
    return counts ? dtype_promote(strong, weak) : strong;
}

DType site_promote(const CallSite *s, int first, int last) {
    DType tensors = NO_DTYPE, points = NO_DTYPE, numbers = NO_DTYPE;
    for (int i = first; i <= last; i++) {
        if (arg_is_tensor(s, i)) {
            const Layout *layout = &arg_value(s, i)->layout;
            DType *class = layout->sizes.rank ? &tensors : &points;
            *class = dtype_promote(*class, layout->dtype);
        } else if (!arg_is_none(s, i) || i == first) {
            Gcd__Item__KindCase kind = number_at(s, i)->kind_case;
            bool is_real = kind == GCD__ITEM__KIND_REAL || kind == GCD__ITEM__KIND_REAL_BITS;
            numbers = dtype_promote(numbers, is_real                           ? site_float(s, I64)
                                             : kind == GCD__ITEM__KIND_BOOLEAN ? BOOL
                                                                               : I64);
        }
    }
    return outrank(tensors, outrank(points, numbers));
}

Node *arg_as(const CallSite *s, int position, DType dtype) {
    if (arg_is_tensor(s, position))
        return cast(s, arg_tensor(s, position), dtype);
    const Item *item = number_at(s, position);
    if (item->kind_case == GCD__ITEM__KIND_SIZE)
        return cast(s, ir_size(s->ir, arg_size(s, position, NULL)), dtype);
    if (item->kind_case == GCD__ITEM__KIND_REAL_BITS) {
        if (dtype_info(dtype)->kind == KIND_INTEGER)
            UNSUPPORTED(s, "argument %d may not fit in %s", position, dtype_info(dtype)->name);
        return cast(
            s, ir_add(s->ir, (Node){OP_SIZE, F64, .with.size = ir_size_of(s->ir, item->real_bits)}),
            dtype);
    }

    /* Whether a number that does not fit wraps or is an error differs from op to op. */
    const DTypeInfo *info = dtype_info(dtype);
    double real = arg_real(s, position, 0);
    bool is_integer = item->kind_case == GCD__ITEM__KIND_INTEGER;
    bool fits = is_integer ? item->integer >= info->min && item->integer <= info->max
                           : real >= (double)info->min && real < (double)info->max + 1;
    if (dtype_is_float8(dtype) ? !(fabs(real) <= 448) : info->kind == KIND_INTEGER && !fits)
        UNSUPPORTED(s, "argument %d does not fit in %s", position, info->name);
    Number number = is_integer && info->kind == KIND_INTEGER ? (Number){.integer = item->integer}
                                                             : number_of(dtype, real);
    return ir_constant(s->ir, dtype, (Dims){0}, number);
}

Node *arg_operand(const CallSite *s, int position, DType dtype) {
    return widen(s, arg_as(s, position, arg_is_tensor(s, position) ? dtype : dtype_widened(dtype)));
}

Node *arg_number(const CallSite *s, int position, const Node *other, double otherwise) {
    return arg_is_none(s, position) ? like(s, other, otherwise) : arg_as(s, position, other->dtype);
}

Node *arg_float(const CallSite *s, int position) {
    Node *x = arg_tensor(s, position);
    if (!dtype_is_float(x->dtype))
        INVALID(s, "argument %d must be a float tensor, not %s", position,
                dtype_info(x->dtype)->name);
    return widen(s, x);
}
