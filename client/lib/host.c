#include "client/lib/host.h"

#include <inttypes.h>
#include <stdlib.h>

static bool allocate(Host *host, DType dtype, int64_t elements, Memory *memory, Error *error) {
    Device *device = ((PlainHost *)host)->device;
    size_t bytes;
    if (__builtin_mul_overflow(elements, dtype_info(dtype)->bytes, &bytes))
        return error_set(error, ERROR_MEMORY, "cannot allocate %" PRId64 " elements", elements);
    memory->handle = memory->data = device->methods->allocate(device, bytes, host->stream, error);
    return memory->data;
}

static void release(Host *host, Memory memory) {
    Device *device = ((PlainHost *)host)->device;
    device->methods->release(device, memory.data, host->stream);
}

typedef struct {
    Workspace base;
    Device *device;
} PlainWorkspace;

/* The stream that used it may be gone by now. */
static void free_workspace(Workspace *workspace) {
    gcd_device_free(((PlainWorkspace *)workspace)->device, workspace->data);
    free(workspace);
}

static Workspace *reserve(Host *host, size_t bytes) {
    Device *device = ((PlainHost *)host)->device;
    Error ignored;
    PlainWorkspace *made = malloc(sizeof *made);
    void *data = made ? device->methods->allocate(device, bytes, host->stream, &ignored) : NULL;
    if (!data) {
        free(made);
        return NULL;
    }
    *made = (PlainWorkspace){{data, free_workspace}, device};
    return &made->base;
}

PlainHost host_plain(Device *device, void *stream) {
    return (PlainHost){{stream, allocate, release, reserve}, device};
}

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
