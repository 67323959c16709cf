#include "daemon/compiler/ir/ops.h"

#include <math.h>

enum {
    FLOATS = 1 << KIND_FLOAT,
    INTEGERS = 1 << KIND_INTEGER,
    BITS = INTEGERS | 1 << KIND_BOOL,
    NUMBERS = INTEGERS | FLOATS,
    ANY = BITS | FLOATS,
};
enum { SLOW = 1, COMPARES = 2, RANKS = 3 };

#define STRUCTURAL(name, operands, class) {#name, operands, CLASS_##class, ANY, 0, 0, NULL, NULL},
#define POINTWISE(name, operands, kinds, traits, ...)                                              \
    {                                                                                              \
        #name,                                                                                     \
        operands,                                                                                  \
        CLASS_POINTWISE,                                                                           \
        kinds,                                                                                     \
        (traits) == SLOW,                                                                          \
        (traits) == COMPARES ? BOOL : (traits) == RANKS ? I64 : NO_DTYPE,                          \
        __VA_ARGS__},

const OpInfo *op_info(Op op) {
    static const OpInfo ops[] = {STRUCTURAL_OPS(STRUCTURAL) POINTWISE_OPS(POINTWISE)};
    return &ops[op];
}

Number number_of(DType dtype, double value) {
    if (dtype_is_float(dtype))
        return (Number){.real = dtype_round(dtype, value)};
    return (Number){.integer = dtype == BOOL ? value != 0 : dtype_wrap(dtype, (int64_t)value)};
}

Number op_identity(Op combiner, DType dtype) {
    if (combiner == OP_ADD || combiner == OP_MUL)
        return number_of(dtype, combiner == OP_MUL);
    if (dtype_is_float(dtype))
        return (Number){.real = combiner == OP_MAX ? -INFINITY : INFINITY};
    return (Number){.integer =
                        combiner == OP_MAX ? dtype_info(dtype)->min : dtype_info(dtype)->max};
}
