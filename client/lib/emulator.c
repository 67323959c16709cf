/* The `emu` device: host memory, kernels as shared objects, and a plain loop for matrix products.
 */
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/device.h"
#include "client/lib/fibers.h"
#include "common/file.h"

static bool enter(Device *device, Error *error) {
    (void)device, (void)error;
    return true;
}

static void leave(Device *device) {
    (void)device;
}

static void close_emulator(Device *device) {
    free(device);
}

/* The loader knows a library by its path, and descriptors' numbers come round again. Dots in the
 * path spell a count, which makes each one new. */
static void *open_from_memory(int file) {
    static atomic_ulong loads;
    char path[256] = "/proc/self/fd/";
    size_t length = strlen(path);
    for (unsigned long count = ++loads; count; count /= 2)
        length += (size_t)snprintf(path + length, sizeof path - length, count % 2 ? "./" : ".//");
    snprintf(path + length, sizeof path - length, "%d", file);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

static bool load(Device *device, Bytes binary, const char *name, const char *nvrtc,
                 LoadedKernel *kernel, Error *error) {
    (void)device, (void)nvrtc;
    int file = memfd_create("gcd-emu", MFD_CLOEXEC);
    bool written = file >= 0 && file_write(file, binary.data, binary.len);
    const char *cause = strerror(errno);
    kernel->module = written ? open_from_memory(file) : NULL;
    kernel->function = kernel->module ? dlsym(kernel->module, EMU_ENTRY) : NULL;
    if (!kernel->function)
        error_set(error, ERROR_DEVICE, "cannot load %s: %s", name, written ? dlerror() : cause);
    if (!kernel->function && kernel->module)
        dlclose(kernel->module);
    if (file >= 0)
        close(file);
    return kernel->function;
}

static void unload(Device *device, LoadedKernel kernel) {
    (void)device;
    dlclose(kernel.module);
}

static bool launch(Device *device, LoadedKernel kernel, int64_t blocks, unsigned threads,
                   void **parameters, void *stream, Error *error) {
    (void)device, (void)stream;
    return fibers_launch((EmuEntry *)kernel.function, blocks, threads, parameters, error);
}

static void read_vector(DType dtype, const void *data, int64_t first, int64_t stride, int64_t count,
                        double *vector) {
    for (int64_t i = 0; i < count; i++)
        vector[i] = dtype_read(dtype, data, first + i * stride);
}

static bool multiply(Device *device, const Product *p, Scratch *scratch, void *stream,
                     Error *error) {
    (void)device, (void)stream;
    double *rows = scratch->take(scratch, (size_t)((p->m + 1) * p->k) * sizeof(double), error);
    if (!rows)
        return false;
    double *column = rows + p->m * p->k;
    for (int64_t b = 0; b < p->batch; b++) {
        for (int64_t i = 0; i < p->m; i++)
            read_vector(p->dtype, p->a.data, b * p->a.batch_stride + i * p->a.row_stride,
                        p->a.column_stride, p->k, rows + i * p->k);
        for (int64_t j = 0; j < p->n; j++) {
            read_vector(p->dtype, p->b.data, b * p->b.batch_stride + j * p->b.column_stride,
                        p->b.row_stride, p->k, column);
            for (int64_t i = 0; i < p->m; i++) {
                double sum = p->bias ? dtype_read(p->dtype, p->bias, j) : 0;
                for (int64_t k = 0; k < p->k; k++)
                    sum += rows[i * p->k + k] * column[k];
                dtype_write(p->dtype, p->out, (b * p->m + i) * p->n + j, sum);
            }
        }
    }
    return true;
}

/* New memory is filled with NaNs, so that an element that no kernel wrote shows. */
static void *allocate(Device *device, size_t bytes, void *stream, Error *error) {
    (void)device, (void)stream;
    void *memory;
    if (posix_memalign(&memory, ALIGNMENT, bytes ? bytes : 1) == 0)
        return memset(memory, 0xff, bytes);
    error_set(error, ERROR_MEMORY, "cannot allocate %zu bytes", bytes);
    return NULL;
}

static void release(Device *device, void *memory, void *stream) {
    (void)device, (void)stream;
    free(memory);
}

static bool copy(Device *device, void *to, const void *from, size_t bytes, Error *error) {
    (void)device, (void)error;
    if (bytes)
        memcpy(to, from, bytes);
    return true;
}

Device *device_open_emulator(Error *error) {
    static const DeviceMethods methods = {enter,  leave,    close_emulator, load,    unload,
                                          launch, multiply, allocate,       release, copy};
    Device *device = malloc(sizeof *device);
    if (device)
        *device = (Device){&methods, "emu"};
    else
        error_set(error, ERROR_MEMORY, "out of memory");
    return device;
}
