/* Where plans run: a GPU through the CUDA driver, or the emulator. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "client/include/gcd.h"
#include "common/dtype.h"
#include "common/wire.h"
#include "kernels/emu_abi.h"

typedef struct gcd_device Device;

/* PyTorch's words, by which batch-size finders know the error. */
#define GPU_IS_FULL "CUDA out of memory."

typedef struct {
    void *module, *function;
} LoadedKernel;

/* See TensorMap in artifact.proto. Strides count elements. */
typedef EmuTensorMap TensorMap;

/* `words` holds the kernel's parameters, each of 64 bits, or the table that is its only one. */
typedef struct {
    LoadedKernel kernel;
    int64_t blocks;
    unsigned threads;
    uint64_t *words;
    size_t word_count;
    bool may_start_early; /* while the kernel before it runs */
    unsigned shared_bytes;
    size_t map_count;
    TensorMap maps[MAX_TENSOR_MAPS];
} KernelCall;

typedef struct {
    void *data;
    int64_t batch_stride, row_stride, column_stride;
} Matrix;

/* out[batch, m, n], which is contiguous, = a[batch, m, k] x b[batch, k, n] + bias[n]. */
typedef struct {
    DType dtype;
    int64_t batch, m, n, k;
    Matrix a, b;
    void *bias, *out;
    bool tf32, reduced_precision_sums, f16_accumulation, no_split_k;
    unsigned algorithm;
} Product;

enum { CONVOLUTION_RANK = 5 }; /* at most */

typedef struct {
    void *data;
    int sizes[CONVOLUTION_RANK], strides[CONVOLUTION_RANK];
} Image;

/* See Convolution in artifact.proto. */
typedef struct {
    DType dtype;
    int rank, groups; /* the rank is the tensors' */
    Image input, weight, out;
    int stride[3], padding[3], dilation[3];
    bool transposed, channels_last, tf32;
} Convolution;

/* Memory that a step needs only while it runs. `take` is called at most once. */
typedef struct Scratch {
    void *(*take)(struct Scratch *self, size_t bytes, Error *error);
} Scratch;

/* Work of the host's own. */
typedef struct {
    bool (*run)(void *context, Error *error);
    void (*free)(void *context);
    void *context;
} Callback;

/* All but `enter` and `close` must be called between `enter` and `leave`. Only `copy` spoils a
 * capture that a user has under way. */
typedef struct {
    bool (*enter)(Device *device, Error *error);
    void (*leave)(Device *device);
    void (*close)(Device *device);
    bool (*load)(Device *device, Bytes binary, const char *name, const char *nvrtc,
                 LoadedKernel *kernel, Error *error);
    void (*unload)(Device *device, LoadedKernel kernel);
    /* If the stream is being captured, that graph keeps these kernels loaded while it lasts. */
    bool (*lend)(Device *device, const LoadedKernel *kernels, size_t count, void *stream,
                 Error *error);
    bool (*launch)(Device *device, const KernelCall *call, void *stream, Error *error);
    bool (*multiply)(Device *device, const Product *product, Scratch *scratch, void *stream,
                     Error *error);
    bool (*convolve)(Device *device, const Convolution *convolution, Scratch *scratch, void *stream,
                     Error *error);
    /* In the stream's order. */
    void *(*allocate)(Device *device, size_t bytes, void *stream, Error *error);
    void (*release)(Device *device, void *memory, void *stream);
    /* In no stream's order: giving it back waits for the work that has been queued. */
    void *(*reserve)(Device *device, size_t bytes);
    void (*give_back)(Device *device, void *memory);
    bool (*queue_copy)(Device *device, void *to, const void *from, size_t bytes, void *stream,
                       Error *error);
    /* Waits for all the device's work, then copies in either direction. */
    bool (*copy)(Device *device, void *to, const void *from, size_t bytes, Error *error);

    /* A number that no other stream has or will have. False while the stream is being captured. */
    bool (*identify)(Device *device, void *stream, uint64_t *id);
    /* In between, work for the side stream does not run but goes into the graph, with its addresses
     * as they are. The graph is NULL on failure. */
    bool (*begin_capture)(Device *device, Error *error);
    void *(*end_capture)(Device *device, Error *error);
    bool (*replay)(Device *device, void *graph, void *stream, Error *error);
    void (*forget)(Device *device, void *graph);

    /* A place in a stream's work, or NULL. None of these waits for the device. */
    void *(*mark)(Device *device, void *stream);
    bool (*has_reached)(Device *device, void *mark);
    /* Of two that it has reached. Negative on failure. */
    double (*seconds_between)(Device *device, void *start, void *end);
    void (*unmark)(Device *device, void *mark);
} DeviceMethods;

struct gcd_device {
    const DeviceMethods *methods;
    char target[16], card[64];
    void *side_stream;
    pthread_mutex_t *capturing; /* over the side stream; one for all who have opened this GPU */
    pthread_mutex_t sharing;    /* over the shares */
    struct Share *shares;
};

typedef struct {
    void *at[MAX_PARAMETERS + MAX_TENSOR_MAPS];
} Parameters;

/* Points them at the call's words, and then at its maps, each of which takes `map_bytes`. */
static inline void **kernel_parameters(const KernelCall *call, const void *maps, size_t map_bytes,
                                       Parameters *parameters) {
    size_t count = 0;
    for (; count < call->word_count && count < MAX_PARAMETERS; count++)
        parameters->at[count] = &call->words[count];
    for (size_t i = 0; i < call->map_count; i++)
        parameters->at[count + i] = (char *)maps + i * map_bytes;
    return parameters->at;
}

Device *device_open_cuda(int ordinal, Error *error);
Device *device_open_emulator(Error *error);
/* The emulator's capture sees no work but libgcd's. This adds the host's, and on success the graph
 * owns the callback. */
bool emulator_capture_callback(Device *emulator, Callback callback, Error *error);
