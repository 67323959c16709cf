/* What a plan borrows from the program that it runs in: memory, and ops that it has no kernel for.
 */
#pragma once

#include "client/lib/device.h"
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

/* The host gives each result its memory: aligned, and at the strides that the result already has.
 */
typedef struct {
    Tensor *operands, *results;
    int64_t *scalars;
    size_t operand_count, result_count, scalar_count;
} HostCall;

/* Memory that outlasts the call, for CUDA graphs that run on the host's stream. */
typedef struct Workspace Workspace;
struct Workspace {
    char *data;
    void (*free)(Workspace *workspace);
    /* These may be NULL. A capture happens between them, in which the host's library is to use this
     * stream, and to take its memory from a pool that lasts as long as the workspace. `leave` gives
     * the bytes by which the pool grew. */
    bool (*enter)(Workspace *workspace, void *stream);
    size_t (*leave)(Workspace *workspace);
};

/* What the host knows of the static inputs that it has been passing. */
typedef struct {
    int moved;   /* the position of one that has been replaced or has moved, or -1 */
    size_t sets; /* how many modules' weights the program is serving; 0 if it is not known */
} Weights;

typedef struct Host Host;
struct Host {
    void *stream;
    bool (*allocate)(Host *host, DType dtype, int64_t elements, Memory *memory, Error *error);
    void (*release)(Host *host, Memory memory);
    Workspace *(*reserve)(Host *host, size_t bytes); /* NULL if there is no room */
    /* These are NULL outside PyTorch. On failure they leave no result to release. The first makes
     * the tensor behind `handle`, which it consumes, the memory of `result`: by a copy if it is not
     * laid out so. */
    bool (*adopt)(Host *host, void *handle, Tensor *result, Error *error);
    bool (*library)(Host *host, const Gcd__Library *op, HostCall *call, Error *error);
    bool (*opaque)(Host *host, uint32_t position, HostCall *call, Error *error);
    Weights (*weights)(Host *host);
    /* Stands for the settings that its library heeds. 0 if library steps cannot be captured. */
    uint64_t library_settings;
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
size_t tensor_bytes(const Tensor *tensor);
/* Whether it has the other's dtype and sizes, and its strides where they matter. */
bool tensor_matches(const Tensor *tensor, const Tensor *other);
/* `values` holds those of the plan's expressions. No type makes a token. */
void tensor_of_type(Tensor *tensor, const Type *type, const int64_t *values);
/* As in the text form, such as "f32[2, 8]{8, 1}". */
const char *tensor_text(Arena *arena, const Tensor *tensor);
