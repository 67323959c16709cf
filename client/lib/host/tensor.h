/* A tensor as a plan sees it: a host's memory, with a dtype, sizes and strides. */
#pragma once

#include "common/dtype.h"
#include "common/size.h"

/* `handle` is the host's own name for it. Memory without one is borrowed. */
typedef struct {
    void *data, *handle;
} Memory;

/* With NO_DTYPE it is a scalar, in sizes[0], or else a token, which has only a handle. */
typedef struct {
    Memory memory;
    DType dtype;
    int rank;
    int64_t sizes[MAX_RANK], strides[MAX_RANK], offset;
} Tensor;

void *tensor_data(const Tensor *tensor);
bool tensor_is_aligned(const Tensor *tensor);
/* How many elements of memory it spans from its first; 0 if it has none. */
int64_t tensor_span(const Tensor *tensor);
size_t tensor_bytes(const Tensor *tensor);
/* Whether it has the other's dtype and sizes, and its strides where they matter. */
bool tensor_matches(const Tensor *tensor, const Tensor *other);
/* `values` holds those of the plan's expressions. No type makes a token. */
void tensor_of_type(Tensor *tensor, const Type *type, const int64_t *values);
/* As in the text form, such as "f32[2, 8]{8, 1}". */
const char *tensor_text(Arena *arena, const Tensor *tensor);
