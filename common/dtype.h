/* Element types, and their values on the CPU. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Numbered as in graph.proto. */
typedef enum {
    NO_DTYPE,
    BOOL,
    U8,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
    E4M3,
    E5M2,
    DTYPE_COUNT
} DType;

/* In the order in which PyTorch promotes them. */
typedef enum { KIND_BOOL, KIND_INTEGER, KIND_FLOAT } DTypeKind;

typedef struct {
    const char *name;
    int bytes;
    DTypeKind kind;
    int64_t min, max;  /* of the integer types and bool */
    int fraction_bits; /* of the floats that are narrower than float32 */
} DTypeInfo;

const DTypeInfo *dtype_info(DType dtype);
/* NO_DTYPE if there is none of that name. */
DType dtype_named(const char *name);
bool dtype_is_valid(int number);
bool dtype_is_float(DType dtype);
bool dtype_is_float8(DType dtype);
/* The type that arithmetic on it is done in: float32 for the narrower floats, else itself. */
DType dtype_widened(DType dtype);

/* The nearest value of a float type, by way of float32 as in PyTorch. One that is too large is an
 * infinity, or NaN in e4m3, which has none. */
double dtype_round(DType dtype, double value);
/* An integer as an integer type holds it, wrapped around. */
int64_t dtype_wrap(DType dtype, int64_t value);
double dtype_read(DType dtype, const void *array, int64_t index);
void dtype_write(DType dtype, void *array, int64_t index, double value);
