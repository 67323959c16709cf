/* The `emu` device: CPU memory, kernels as shared objects, and work that is done as it is queued.
 */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/device/emu/convolve.h"
#include "client/lib/device/emu/fibers.h"
#include "client/lib/device/emu/work.h"
#include "common/system/file.h"

typedef struct {
    Device base;
    EmuGraph *captured; /* its address is the side stream */
    pthread_mutex_t lock;
    pthread_mutex_t replaying; /* as on a stream, graphs take turns: they share a workspace */
} Emulator;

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
 * path spell a count, which makes each one new. It starts from the counter's address, since a
 * process may hold several copies of libgcd. */
static void *open_from_memory(int file) {
    static atomic_ulong loads;
    char path[256] = "/proc/self/fd/";
    size_t length = strlen(path);
    for (unsigned long count = ((uintptr_t)&loads << 16) + ++loads; count; count /= 2)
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

static bool lend(Device *device, const LoadedKernel *kernels, size_t count, void *stream,
                 Error *error) {
    (void)device, (void)kernels, (void)count, (void)stream, (void)error;
    return true;
}

static bool queue(Device *device, const EmuWork *work, void *stream, Error *error) {
    return stream == device->side_stream
               ? emu_graph_add(((Emulator *)device)->captured, work, error)
               : emu_work_do(work, error);
}

static bool launch(Device *device, const KernelCall *call, void *stream, Error *error) {
    return queue(device, &(EmuWork){EMU_KERNEL, .call = *call}, stream, error);
}

static bool multiply(Device *device, const Product *p, Scratch *scratch, void *stream,
                     Error *error) {
    EmuWork work = {EMU_PRODUCT, .product = *p};
    work.scratch = scratch->take(scratch, emu_scratch_bytes(p), error);
    return work.scratch && queue(device, &work, stream, error);
}

static bool convolve(Device *device, const Convolution *c, Scratch *scratch, void *stream,
                     Error *error) {
    EmuWork work = {EMU_CONVOLUTION, .convolution = *c};
    work.scratch = scratch->take(scratch, emu_convolution_scratch_bytes(c), error);
    return work.scratch && queue(device, &work, stream, error);
}

static bool queue_copy(Device *device, void *to, const void *from, size_t bytes, void *stream,
                       Error *error) {
    return queue(device, &(EmuWork){EMU_COPY, .to = to, .from = from, .bytes = bytes}, stream,
                 error);
}

bool emulator_capture_callback(Device *emulator, Callback callback, Error *error) {
    return queue(emulator, &(EmuWork){EMU_CALLBACK, .callback = callback}, emulator->side_stream,
                 error);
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

static void *reserve(Device *device, size_t bytes) {
    Error ignored;
    return allocate(device, bytes, NULL, &ignored);
}

static void give_back(Device *device, void *memory) {
    release(device, memory, NULL);
}

static bool copy(Device *device, void *to, const void *from, size_t bytes, Error *error) {
    (void)device, (void)error;
    if (bytes)
        memcpy(to, from, bytes);
    return true;
}

static bool identify(Device *device, void *stream, uint64_t *id) {
    (void)device;
    *id = (uintptr_t)stream;
    return true;
}

static bool begin_capture(Device *device, Error *error) {
    return (((Emulator *)device)->captured = calloc(1, sizeof(EmuGraph))) ||
           error_set(error, ERROR_MEMORY, "out of memory");
}

static void *end_capture(Device *device, Error *error) {
    (void)error;
    return ((Emulator *)device)->captured;
}

static bool replay(Device *device, void *graph, void *stream, Error *error) {
    (void)stream;
    pthread_mutex_lock(&((Emulator *)device)->replaying);
    bool done = emu_graph_run(graph, error);
    pthread_mutex_unlock(&((Emulator *)device)->replaying);
    return done;
}

static void forget(Device *device, void *graph) {
    (void)device;
    emu_graph_free(graph);
}

/* It plays a GPU whose work takes no time, so that what is recorded never depends on a clock. */
static void *mark(Device *device, void *stream) {
    (void)stream;
    return device;
}

static bool has_reached(Device *device, void *place) {
    (void)device, (void)place;
    return true;
}

static double seconds_between(Device *device, void *start, void *end) {
    (void)device, (void)start, (void)end;
    return 0;
}

static void unmark(Device *device, void *place) {
    (void)device, (void)place;
}

Device *device_open_emulator(Error *error) {
    static const DeviceMethods methods = {
        enter,     leave,      close_emulator, load,        unload,          lend,
        launch,    multiply,   convolve,       allocate,    release,         reserve,
        give_back, queue_copy, copy,           identify,    begin_capture,   end_capture,
        replay,    forget,     mark,           has_reached, seconds_between, unmark};
    Emulator *emulator = malloc(sizeof *emulator);
    if (!emulator) {
        error_set(error, ERROR_MEMORY, "out of memory");
        return NULL;
    }
    *emulator = (Emulator){
        {&methods, "emu", "emu", &emulator->captured, &emulator->lock, PTHREAD_MUTEX_INITIALIZER},
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .replaying = PTHREAD_MUTEX_INITIALIZER};
    return &emulator->base;
}
