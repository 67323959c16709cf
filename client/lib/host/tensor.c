#include "client/lib/host/tensor.h"

#include <inttypes.h>

void *tensor_data(const Tensor *tensor) {
    char *first = tensor->memory.data; /* an empty tensor may have none */
    return first ? first + tensor->offset * dtype_info(tensor->dtype)->bytes : NULL;
}

bool tensor_is_aligned(const Tensor *tensor) {
    return (uintptr_t)tensor->memory.data % ALIGNMENT == 0;
}

int64_t tensor_span(const Tensor *tensor) {
    int64_t span = 1;
    for (int d = 0; d < tensor->rank; d++) {
        int64_t reach;
        if (!tensor->sizes[d])
            return 0;
        if (__builtin_mul_overflow(tensor->sizes[d] - 1, tensor->strides[d], &reach) ||
            __builtin_add_overflow(span, reach, &span))
            span = INT64_MAX;
    }
    return span;
}

size_t tensor_bytes(const Tensor *tensor) {
    return (size_t)tensor_span(tensor) * (size_t)dtype_info(tensor->dtype)->bytes;
}

bool tensor_matches(const Tensor *tensor, const Tensor *other) {
    bool sizes = tensor->dtype == other->dtype && tensor->rank == other->rank, strides = true;
    for (int d = 0; sizes && d < tensor->rank; d++) {
        sizes = tensor->sizes[d] == other->sizes[d];
        strides &= tensor->strides[d] == other->strides[d] || tensor->sizes[d] == 1;
    }
    return sizes && (strides || !tensor_span(tensor));
}

void tensor_of_type(Tensor *tensor, const Type *type, const int64_t *values) {
    tensor->dtype = type ? (DType)type->dtype : NO_DTYPE;
    tensor->rank = type ? (int)type->n_sizes : 0;
    tensor->offset = type ? size_value(type->offset, values) : 0;
    for (int d = 0; d < tensor->rank; d++) {
        tensor->sizes[d] = size_value(type->sizes[d], values);
        tensor->strides[d] = size_value(type->strides[d], values);
    }
}

static void print_numbers(Text *text, const char *brackets, const int64_t *numbers, int count) {
    text_add(text, "%c", brackets[0]);
    for (int d = 0; d < count; d++)
        text_add(text, "%s%" PRId64, d ? ", " : "", numbers[d]);
    text_add(text, "%c", brackets[1]);
}

const char *tensor_text(Arena *arena, const Tensor *tensor) {
    if (!tensor->dtype)
        return arena_format(arena, "the scalar %" PRId64, tensor->sizes[0]);
    Text text = text_new(arena);
    text_put(&text, dtype_info(tensor->dtype)->name);
    print_numbers(&text, "[]", tensor->sizes, tensor->rank);
    print_numbers(&text, "{}", tensor->strides, tensor->rank);
    return text.data;
}
