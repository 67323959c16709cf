/* What a plan borrows from the program that it runs in: memory, and ops that it has no kernel for.
 */
#pragma once

#include "client/lib/device.h"
#include "common/size.h"

/* `handle` is the host's own name for it. */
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

/* The host gives each result its memory: aligned, and at the strides that the result already has.
 */
typedef struct {
    Tensor *operands, *results;
    int64_t *scalars;
    size_t operand_count, result_count, scalar_count;
} HostCall;

typedef struct Host Host;
struct Host {
    void *stream;
    bool (*allocate)(Host *host, DType dtype, int64_t elements, Memory *memory, Error *error);
    void (*release)(Host *host, Memory memory);
    /* These are NULL outside PyTorch. On failure they leave no result to release. The first makes
     * the tensor behind `handle`, which it consumes, the memory of `result`: by a copy if it is not
     * laid out so. */
    bool (*adopt)(Host *host, void *handle, Tensor *result, Error *error);
    bool (*library)(Host *host, const Gcd__Library *op, HostCall *call, Error *error);
    bool (*opaque)(Host *host, uint32_t position, HostCall *call, Error *error);
};

/* The host of a plain C program: the device's own allocator, and nothing else. */
typedef struct {
    Host base;
    Device *device;
} PlainHost;

PlainHost host_plain(Device *device, void *stream);

void *tensor_data(const Tensor *tensor);
bool tensor_is_aligned(const Tensor *tensor);
/* How many elements of memory it spans from its first; 0 if it has none. */
int64_t tensor_span(const Tensor *tensor);
/* Whether it has the other's dtype and sizes, and its strides where they matter. */
bool tensor_matches(const Tensor *tensor, const Tensor *other);
/* `values` holds those of the plan's expressions. No type makes a token. */
void tensor_of_type(Tensor *tensor, const Type *type, const int64_t *values);
/* As in the text form, such as "f32[2, 8]{8, 1}". */
const char *tensor_text(Arena *arena, const Tensor *tensor);
