#include "client/tools/show.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { SHOWN = 8 };

static int64_t count_elements(const Tensor *t) {
    int64_t count = tensor_span(t) > 0;
    for (int d = 0; d < t->rank; d++)
        count *= t->sizes[d];
    return count;
}

/* In row-major order. */
static double element(const Tensor *t, const void *data, int64_t position) {
    int64_t offset = 0;
    for (int d = t->rank - 1; d >= 0; position /= t->sizes[d--])
        offset += position % t->sizes[d] * t->strides[d];
    return dtype_read(t->dtype, data, offset);
}

void show_values(Arena *arena, const Tensor *t, const void *data) {
    int64_t count = count_elements(t);
    double sum = 0;
    printf("%s =", tensor_text(arena, t));
    for (int64_t i = 0; i < count; i++) {
        sum += element(t, data, i);
        if (i < SHOWN)
            printf(" %.6g", element(t, data, i));
    }
    printf("%s (sum %.9g)\n", count > SHOWN ? " ..." : "", sum);
}

void show_difference(Arena *arena, const Tensor *t, const void *data, const Tensor *expected) {
    if (t->rank != expected->rank ||
        memcmp(t->sizes, expected->sizes, (size_t)t->rank * sizeof(int64_t)) != 0)
        arena_fail(arena, ERROR_INVALID, "the data expects %s", tensor_text(arena, expected));
    double largest = 0;
    for (int64_t i = 0, count = count_elements(t); i < count; i++) {
        double a = element(t, data, i), b = element(expected, expected->memory.data, i);
        largest = fmax(largest, isnan(a) != isnan(b) ? INFINITY : fabs(a - b));
    }
    printf("  expected: ");
    show_values(arena, expected, expected->memory.data);
    printf("  largest difference: %.6g\n", largest);
}
