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
    [F16] = {"f16", 2, KIND_FLOAT, .fraction_bits = 10},
    [BF16] = {"bf16", 2, KIND_FLOAT, .fraction_bits = 7},
    [F32] = {"f32", 4, KIND_FLOAT, 0, 0},
    [F64] = {"f64", 8, KIND_FLOAT, 0, 0},
    [E4M3] = {"e4m3", 1, KIND_FLOAT, .fraction_bits = 3},
    [E5M2] = {"e5m2", 1, KIND_FLOAT, .fraction_bits = 2},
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

bool dtype_is_float8(DType dtype) {
    return dtype == E4M3 || dtype == E5M2;
}

DType dtype_widened(DType dtype) {
    return dtypes[dtype].fraction_bits ? F32 : dtype;
}

/* A narrow float is a sign, an exponent and a fraction. Magnitudes from `overflow` on are not
 * finite: in IEEE's formats all those with the top exponent, and in e4m3 only the last. */
typedef struct {
    int sign, width, bias, overflow, nan;
} Format;

static Format format_of(DType dtype) {
    int sign = 1 << (8 * dtypes[dtype].bytes - 1), width = dtypes[dtype].fraction_bits;
    int nan = sign - 1, top = nan >> width;
    return (Format){sign, width, top / 2, dtype == E4M3 ? nan : top << width, nan};
}

static double decode(DType dtype, int bits) {
    Format f = format_of(dtype);
    int rest = bits & ~f.sign, exponent = rest >> f.width, fraction = rest & ((1 << f.width) - 1);
    double magnitude = rest >= f.overflow ? (fraction ? NAN : INFINITY)
                       : exponent ? ldexp(fraction + (1 << f.width), exponent - f.bias - f.width)
                                  : ldexp(fraction, 1 - f.bias - f.width);
    return bits & f.sign ? -magnitude : magnitude;
}

static int encode(DType dtype, float value) {
    Format f = format_of(dtype);
    int bits = isnan(value) ? f.nan : f.overflow;
    if (isfinite(value)) {
        int exponent = value == 0 || ilogbf(value) < 1 - f.bias ? 1 - f.bias : ilogbf(value);
        /* The leading 1 of the rounded fraction carries into the exponent's field. */
        bits = ((exponent + f.bias - 1) << f.width) +
               (int)rint(ldexp(fabsf(value), f.width - exponent));
        bits = bits < f.overflow ? bits : f.overflow;
    }
    return bits | (signbit(value) ? f.sign : 0);
}

double dtype_round(DType dtype, double value) {
    if (dtype == F64)
        return value;
    return dtype == F32 ? (float)value : decode(dtype, encode(dtype, (float)value));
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
    return dtype_is_float(dtype) ? decode(dtype, (int)bits) : (double)dtype_wrap(dtype, bits);
}

void dtype_write(DType dtype, void *array, int64_t index, double value) {
    char *element = (char *)array + index * dtypes[dtype].bytes;
    if (dtype == F64) {
        *(double *)element = value;
    } else if (dtype == F32) {
        *(float *)element = (float)value;
    } else {
        int64_t bits =
            dtype_is_float(dtype) ? encode(dtype, (float)value) : dtype_wrap(dtype, (int64_t)value);
        memcpy(element, &bits, dtypes[dtype].bytes);
    }
}
