/* A GPU, through the driver's API. The driver is opened at run time, so gcd loads without one. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "client/lib/cublas.h"

// clang-format off
#define FUNCTIONS(X) \
    X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuDeviceGet) X(cuDeviceGetAttribute) \
    X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) X(cuCtxPushCurrent) \
    X(cuCtxPopCurrent) X(cuModuleLoadData) X(cuModuleGetFunction) X(cuModuleUnload) \
    X(cuLaunchKernel) X(cuMemAllocAsync) X(cuMemFreeAsync) X(cuMemcpy)
/* A driver without these is too old for any kernel, which load() says in plainer words. */
#define GRAPH_FUNCTIONS(X) \
    X(cuMemcpyDtoDAsync) X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamGetId) \
    X(cuStreamIsCapturing) X(cuStreamBeginCapture) X(cuStreamEndCapture) \
    X(cuThreadExchangeStreamCaptureMode) X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) \
    X(cuGraphDestroy) X(cuGraphExecDestroy)
// clang-format on

/* cuda.h renames some functions to their current versions, which takes a second expansion. */
#define QUOTE(name) #name
#define SYMBOL(name) QUOTE(name)

typedef struct {
    Device base;
    CUdevice gpu;
    CUcontext context;
    int driver_version; /* 13000 for CUDA 13.0 */
    Blas *blas;
    bool has_graphs;
    CUresult (*synchronize)(void);
#define X(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    FUNCTIONS(X)
    GRAPH_FUNCTIONS(X)
#undef X
} Gpu;

static bool check(const Gpu *gpu, CUresult result, const char *what, Error *error) {
    const char *cause = NULL;
    if (result == CUDA_SUCCESS)
        return true;
    gpu->cuGetErrorString(result, &cause);
    return error_set(error, result == CUDA_ERROR_OUT_OF_MEMORY ? ERROR_MEMORY : ERROR_DEVICE,
                     "cannot %s: %s (CUDA error %d)", what, cause ? cause : "unknown", result);
}

/* The calling thread may have no current context, or another GPU's. */
static bool enter(Device *device, Error *error) {
    Gpu *gpu = (Gpu *)device;
    return check(gpu, gpu->cuCtxPushCurrent(gpu->context), "enter the GPU's context", error);
}

static void leave(Device *device) {
    CUcontext popped;
    ((Gpu *)device)->cuCtxPopCurrent(&popped);
}

static void close_gpu(Device *device) {
    Gpu *gpu = (Gpu *)device;
    Error ignored;
    bool entered = enter(device, &ignored);
    blas_free(gpu->blas);
    if (entered && device->side_stream)
        gpu->cuStreamDestroy(device->side_stream);
    if (entered)
        leave(device);
    gpu->cuDevicePrimaryCtxRelease(gpu->gpu);
    free(gpu);
}

/* Asking for the function makes the driver load it now. A lazy load at the first launch could
 * deadlock with a collective that is waiting for that launch. */
static bool load(Device *device, Bytes binary, const char *name, const char *nvrtc,
                 LoadedKernel *kernel, Error *error) {
    Gpu *gpu = (Gpu *)device;
    int major = gpu->driver_version / 1000, minor = gpu->driver_version % 1000 / 10;
    if (major < strtol(nvrtc, NULL, 10))
        return error_set(error, ERROR_DEVICE,
                         "the NVIDIA driver supports CUDA %d.%d, which is too old for kernels from "
                         "NVRTC %.16s: update the driver, or set GCD_NVRTC_DIR to an NVRTC %d",
                         major, minor, nvrtc, major);
    CUmodule module;
    CUfunction function;
    if (!check(gpu, gpu->cuModuleLoadData(&module, binary.data), "load a kernel", error))
        return error_wrap(error, "NVRTC %.16s with a driver for CUDA %d.%d", nvrtc, major, minor);
    if (!check(gpu, gpu->cuModuleGetFunction(&function, module, name), "find a kernel", error)) {
        gpu->cuModuleUnload(module);
        return false;
    }
    *kernel = (LoadedKernel){module, function};
    return true;
}

static void unload(Device *device, LoadedKernel kernel) {
    ((Gpu *)device)->cuModuleUnload(kernel.module);
}

static bool launch(Device *device, const KernelCall *call, void *stream, Error *error) {
    Gpu *gpu = (Gpu *)device;
    void *parameters[MAX_PARAMETERS];
    return check(gpu,
                 gpu->cuLaunchKernel(call->kernel.function, (unsigned)call->blocks, 1, 1,
                                     call->threads, 1, 1, 0, stream,
                                     kernel_parameters(call, parameters), NULL),
                 "launch a kernel", error);
}

static bool multiply(Device *device, const Product *product, Scratch *scratch, void *stream,
                     Error *error) {
    return blas_multiply(((Gpu *)device)->blas, product, scratch, stream, error);
}

static void *allocate(Device *device, size_t bytes, void *stream, Error *error) {
    Gpu *gpu = (Gpu *)device;
    CUdeviceptr memory = 0;
    bool done =
        check(gpu, gpu->cuMemAllocAsync(&memory, bytes ? bytes : 1, stream), "allocate", error);
    return done ? (void *)(uintptr_t)memory : NULL; // NOLINT(performance-no-int-to-ptr)
}

static void release(Device *device, void *memory, void *stream) {
    ((Gpu *)device)->cuMemFreeAsync((uintptr_t)memory, stream);
}

static bool queue_copy(Device *device, void *to, const void *from, size_t bytes, void *stream,
                       Error *error) {
    Gpu *gpu = (Gpu *)device;
    return check(gpu, gpu->cuMemcpyDtoDAsync((uintptr_t)to, (uintptr_t)from, bytes, stream), "copy",
                 error);
}

/* The driver refuses to wait for a context while one of its streams is being captured. */
static bool copy(Device *device, void *to, const void *from, size_t bytes, Error *error) {
    Gpu *gpu = (Gpu *)device;
    pthread_mutex_lock(device->capturing);
    bool done =
        check(gpu, gpu->synchronize(), "finish the GPU's work", error) &&
        check(gpu, bytes ? gpu->cuMemcpy((uintptr_t)to, (uintptr_t)from, bytes) : CUDA_SUCCESS,
              "copy", error) &&
        check(gpu, gpu->synchronize(), "finish a copy", error);
    pthread_mutex_unlock(device->capturing);
    return done;
}

static bool identify(Device *device, void *stream, uint64_t *id) {
    Gpu *gpu = (Gpu *)device;
    CUstreamCaptureStatus status;
    unsigned long long number;
    if (!gpu->has_graphs || gpu->cuStreamIsCapturing(stream, &status) ||
        status != CU_STREAM_CAPTURE_STATUS_NONE || gpu->cuStreamGetId(stream, &number))
        return false;
    *id = number;
    return true;
}

/* In the relaxed mode other threads may go on allocating, pinning memory and querying events. */
static bool begin_capture(Device *device, Error *error) {
    Gpu *gpu = (Gpu *)device;
    return check(gpu,
                 gpu->cuStreamBeginCapture(device->side_stream, CU_STREAM_CAPTURE_MODE_RELAXED),
                 "begin a capture", error);
}

static void *end_capture(Device *device, Error *error) {
    Gpu *gpu = (Gpu *)device;
    CUgraph graph;
    CUgraphExec ready = NULL;
    if (!check(gpu, gpu->cuStreamEndCapture(device->side_stream, &graph), "end a capture", error))
        return NULL;
    bool done =
        check(gpu, gpu->cuGraphInstantiateWithFlags(&ready, graph, 0), "build a CUDA graph", error);
    gpu->cuGraphDestroy(graph);
    return done ? ready : NULL;
}

static bool replay(Device *device, void *graph, void *stream, Error *error) {
    Gpu *gpu = (Gpu *)device;
    return check(gpu, gpu->cuGraphLaunch(graph, stream), "launch a CUDA graph", error);
}

/* A garbage collector may call this in the middle of the user's own capture. */
static void forget(Device *device, void *graph) {
    Gpu *gpu = (Gpu *)device;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    gpu->cuThreadExchangeStreamCaptureMode(&mode);
    gpu->cuGraphExecDestroy(graph);
    gpu->cuThreadExchangeStreamCaptureMode(&mode);
}

static bool open_driver(Gpu *gpu, Error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    bool complete = library && (gpu->synchronize = dlsym(library, "cuCtxSynchronize"));
#define X(name) complete = complete && (gpu->name = dlsym(library, SYMBOL(name)));
    FUNCTIONS(X)
#undef X
    if (!complete)
        error_set(error, ERROR_DEVICE, "no usable NVIDIA driver: %s", dlerror());
    gpu->has_graphs = complete;
#define X(name) gpu->has_graphs = gpu->has_graphs && (gpu->name = dlsym(library, SYMBOL(name)));
    GRAPH_FUNCTIONS(X)
#undef X
    return complete && check(gpu, gpu->cuInit(0), "start the NVIDIA driver", error) &&
           check(gpu, gpu->cuDriverGetVersion(&gpu->driver_version), "ask the driver's version",
                 error);
}

static bool open_gpu(Gpu *gpu, int ordinal, Error *error) {
    int major = 0, minor = 0;
    if (!check(gpu, gpu->cuDeviceGet(&gpu->gpu, ordinal), "find the GPU", error))
        return false;
    gpu->cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu->gpu);
    gpu->cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu->gpu);
    snprintf(gpu->base.target, sizeof gpu->base.target, "sm_%d%d", major % 100, minor % 10);
    return check(gpu, gpu->cuDevicePrimaryCtxRetain(&gpu->context, gpu->gpu), "open the GPU",
                 error);
}

static bool open_side_stream(Gpu *gpu, Error *error) {
    CUstream stream = NULL;
    if (!enter(&gpu->base, error))
        return false;
    check(gpu, gpu->cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "make a stream", error);
    leave(&gpu->base);
    return (gpu->base.side_stream = stream);
}

Device *device_open_cuda(int ordinal, Error *error) {
    static const DeviceMethods methods = {
        enter,   leave,      close_gpu, load,     unload,        launch,      multiply, allocate,
        release, queue_copy, copy,      identify, begin_capture, end_capture, replay,   forget};
    enum { LOCKS = 64 };
    static pthread_mutex_t locks[LOCKS] = {[0 ... LOCKS - 1] = PTHREAD_MUTEX_INITIALIZER};
    Gpu *gpu = calloc(1, sizeof *gpu);
    Blas *blas = blas_new();
    if (!gpu || !blas) {
        error_set(error, ERROR_MEMORY, "out of memory");
    } else if (open_driver(gpu, error) && open_gpu(gpu, ordinal, error)) {
        gpu->base.methods = &methods;
        gpu->blas = blas;
        gpu->base.capturing = &locks[(size_t)ordinal % LOCKS];
        if (!gpu->has_graphs || open_side_stream(gpu, error))
            return &gpu->base;
        close_gpu(&gpu->base);
        return NULL;
    }
    if (blas)
        blas_free(blas);
    free(gpu);
    return NULL;
}
