/* Where plans run: a GPU through the CUDA driver, or the emulator. */
#pragma once

#include "client/include/gcd.h"
#include "common/dtype.h"
#include "common/wire.h"

typedef struct gcd_device Device;

typedef struct {
    void *module, *function;
} LoadedKernel;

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
    bool tf32, reduced_precision_sums;
} Product;

/* Memory that a product needs only while it runs. `take` is called at most once. */
typedef struct Scratch {
    void *(*take)(struct Scratch *self, size_t bytes, Error *error);
} Scratch;

/* All but `enter` and `close` must be called between `enter` and `leave`. */
typedef struct {
    bool (*enter)(Device *device, Error *error);
    void (*leave)(Device *device);
    void (*close)(Device *device);
    bool (*load)(Device *device, Bytes binary, const char *name, const char *nvrtc,
                 LoadedKernel *kernel, Error *error);
    void (*unload)(Device *device, LoadedKernel kernel);
    bool (*launch)(Device *device, LoadedKernel kernel, int64_t blocks, unsigned threads,
                   void **parameters, void *stream, Error *error);
    bool (*multiply)(Device *device, const Product *product, Scratch *scratch, void *stream,
                     Error *error);
    /* In the stream's order. */
    void *(*allocate)(Device *device, size_t bytes, void *stream, Error *error);
    void (*release)(Device *device, void *memory, void *stream);
    /* Waits for all the device's work, then copies in either direction. */
    bool (*copy)(Device *device, void *to, const void *from, size_t bytes, Error *error);
} DeviceMethods;

struct gcd_device {
    const DeviceMethods *methods;
    char target[16];
};

Device *device_open_cuda(int ordinal, Error *error);
Device *device_open_emulator(Error *error);
