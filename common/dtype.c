#include "common/dtype.h"

#include <math.h>
#include <string.h>

static const DTypeInfo dtypes[DTYPE_COUNT] = {
    [NO_DTYPE] = {"none", 0, KIND_BOOL, 0, 0},
    [BOOL] = {"bool", 1, KIND_BOOL, 0, 1},
    [U8] = {"u8", 1, KIND_INTEGER, 0, UINT8_MAX},
    [I8] = {"i8", 1, KIND_INTEGER, INT8_MIN, INT8_MAX},
    [I16] = {"i16", 2, KIND_INTEGER, INT16_MIN, INT16_MAX},
    [I32] = {"i32", 4, KIND_INTEGER, INT32_MIN, INT32_MAX},
    [I64] = {"i64", 8, KIND_INTEGER, INT64_MIN, INT64_MAX},
    [F16] = {"f16", 2, KIND_FLOAT, 0, 0},
    [BF16] = {"bf16", 2, KIND_FLOAT, 0, 0},
    [F32] = {"f32", 4, KIND_FLOAT, 0, 0},
    [F64] = {"f64", 8, KIND_FLOAT, 0, 0},
};

const DTypeInfo *dtype_info(DType dtype) {
    return &dtypes[dtype];
}

DType dtype_named(const char *name) {
    for (DType dtype = BOOL; dtype < DTYPE_COUNT; dtype++)
        if (!strcmp(dtypes[dtype].name, name))
            return dtype;
    return NO_DTYPE;
}

bool dtype_is_valid(int number) {
    return number > NO_DTYPE && number < DTYPE_COUNT;
}

bool dtype_is_float(DType dtype) {
    return dtypes[dtype].kind == KIND_FLOAT;
}

DType dtype_widened(DType dtype) {
    return dtype == F16 || dtype == BF16 ? F32 : dtype;
}

/* Both 16-bit floats are IEEE formats: a sign, then 15 bits split between exponent and fraction. */
static int fraction_bits(DType dtype) {
    return dtype == F16 ? 10 : 7;
}

static double decode16(DType dtype, uint16_t bits) {
    int width = fraction_bits(dtype), top = 0x7fff >> width, bias = top / 2;
    int exponent = (bits & 0x7fff) >> width, fraction = bits & ((1 << width) - 1);
    double magnitude = exponent == top ? (fraction ? NAN : INFINITY)
                       : exponent      ? ldexp(fraction + (1 << width), exponent - bias - width)
                                       : ldexp(fraction, 1 - bias - width);
    return bits & 0x8000 ? -magnitude : magnitude;
}

static uint16_t encode16(DType dtype, float value) {
    int width = fraction_bits(dtype), top = 0x7fff >> width, bias = top / 2;
    int infinity = top << width, bits = isnan(value) ? 0x7fff : infinity;
    if (isfinite(value)) {
        int exponent = value == 0 || ilogbf(value) < 1 - bias ? 1 - bias : ilogbf(value);
        /* The leading 1 of the rounded fraction carries into the exponent's field. */
        bits = ((exponent + bias - 1) << width) + (int)rint(ldexp(fabsf(value), width - exponent));
        bits = bits < infinity ? bits : infinity;
    }
    return (uint16_t)(bits | (signbit(value) ? 0x8000 : 0));
}

double dtype_round(DType dtype, double value) {
    if (dtype == F64)
        return value;
    return dtype == F32 ? (float)value : decode16(dtype, encode16(dtype, (float)value));
}

int64_t dtype_wrap(DType dtype, int64_t value) {
    if (dtype == BOOL)
        return value != 0;
    const DTypeInfo *info = &dtypes[dtype];
    uint64_t mask = (uint64_t)info->max - (uint64_t)info->min;
    return (int64_t)((((uint64_t)value - (uint64_t)info->min) & mask) + (uint64_t)info->min);
}

double dtype_read(DType dtype, const void *array, int64_t index) {
    const char *element = (const char *)array + index * dtypes[dtype].bytes;
    if (dtype == F64)
        return *(const double *)element;
    if (dtype == F32)
        return *(const float *)element;
    int64_t bits = 0; /* every machine that CUDA runs on is little-endian */
    memcpy(&bits, element, dtypes[dtype].bytes);
    return dtype_is_float(dtype) ? decode16(dtype, (uint16_t)bits)
                                 : (double)dtype_wrap(dtype, bits);
}

void dtype_write(DType dtype, void *array, int64_t index, double value) {
    char *element = (char *)array + index * dtypes[dtype].bytes;
    if (dtype == F64) {
        *(double *)element = value;
    } else if (dtype == F32) {
        *(float *)element = (float)value;
    } else {
        int64_t bits = dtype_is_float(dtype) ? encode16(dtype, (float)value)
                                             : dtype_wrap(dtype, (int64_t)value);
        memcpy(element, &bits, dtypes[dtype].bytes);
    }
}
