/* A GPU, through the driver's API. */
#include <stdio.h>
#include <stdlib.h>

#include "client/lib/device/cuda/cublas.h"
#include "client/lib/device/cuda/cudnn.h"
#include "client/lib/device/cuda/modules.h"

typedef struct {
    Device base;
    Driver driver;
    CUdevice gpu;
    CUcontext context;
    Modules modules;
    Blas *blas;
    Dnn dnn;
} Gpu;

static _Thread_local struct {
    int depth;
    CUstreamCaptureMode other_mode;
} visit;

static const Driver *driver_of(const Device *device) {
    return &((const Gpu *)device)->driver;
}

/* The calling thread may have no current context, or another GPU's. And a user's capture may be
 * under way, on this thread if a garbage collector has brought it here. Outside the relaxed mode,
 * loading, unloading, allocating or freeing anything would spoil that. */
static bool enter(Device *device, Error *error) {
    const Driver *d = driver_of(device);
    if (!driver_check(d, d->cuCtxPushCurrent(((Gpu *)device)->context), "enter the GPU's context",
                      error))
        return false;
    if (d->has_graphs && visit.depth++ == 0) {
        visit.other_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        d->cuThreadExchangeStreamCaptureMode(&visit.other_mode);
    }
    return true;
}

static void leave(Device *device) {
    const Driver *d = driver_of(device);
    CUcontext popped;
    if (d->has_graphs && --visit.depth == 0)
        d->cuThreadExchangeStreamCaptureMode(&visit.other_mode);
    d->cuCtxPopCurrent(&popped);
}

static void close_gpu(Device *device) {
    Gpu *gpu = (Gpu *)device;
    Error ignored;
    bool entered = enter(device, &ignored);
    blas_free(gpu->blas);
    dnn_close(&gpu->dnn);
    if (entered)
        modules_close(&gpu->modules);
    if (entered && device->side_stream)
        gpu->driver.cuStreamDestroy(device->side_stream);
    if (entered)
        leave(device);
    gpu->driver.cuDevicePrimaryCtxRelease(gpu->gpu);
    free(gpu);
}

static bool load(Device *device, Bytes binary, const char *name, const char *nvrtc,
                 LoadedKernel *kernel, Error *error) {
    return modules_load(&((Gpu *)device)->modules, binary, name, nvrtc, kernel, error);
}

static void unload(Device *device, LoadedKernel kernel) {
    modules_unload(&((Gpu *)device)->modules, kernel);
}

static bool lend(Device *device, const LoadedKernel *kernels, size_t count, void *stream,
                 Error *error) {
    return modules_lend(&((Gpu *)device)->modules, kernels, count, stream, error);
}

/* The driver counts dimensions from the innermost. A stride must be aligned even where it is never
 * used. */
static bool encode_map(const Driver *d, const TensorMap *map, CUtensorMap *encoded, Error *error) {
    cuuint64_t sizes[4], bytes[4];
    for (int i = 0; i < 4; i++) {
        sizes[i] = (cuuint64_t)map->sizes[3 - i];
        bytes[i] = sizes[i] == 1 ? ALIGNMENT : 2 * (cuuint64_t)map->strides[3 - i];
    }
    CUresult result = d->cuTensorMapEncodeTiled(
        encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, (void *)map->data, sizes, bytes + 1,
        (cuuint32_t[]){64, map->box_rows, 1, 1}, (cuuint32_t[]){1, 1, 1, 1},
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return driver_check(d, result, "describe a tensor to the copy engine", error);
}

static bool launch(Device *device, const KernelCall *call, void *stream, Error *error) {
    const Driver *d = driver_of(device);
    CUfunction function = call->kernel.function;
    CUtensorMap maps[MAX_TENSOR_MAPS];
    for (size_t i = 0; i < call->map_count; i++)
        if (!encode_map(d, &call->maps[i], &maps[i], error))
            return false;
    if (call->shared_bytes &&
        !driver_check(d,
                      d->cuFuncSetAttribute(function,
                                            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                            (int)call->shared_bytes),
                      "give a kernel its shared memory", error))
        return false;
    Parameters room;
    void **parameters = kernel_parameters(call, maps, sizeof *maps, &room);
    CUlaunchAttribute early = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig shape = {
        (unsigned)call->blocks, 1, 1, call->threads, 1, 1, call->shared_bytes, stream, &early, 1};
    /* Before 12.3 a capture could not hold such a launch. */
    CUresult result = call->may_start_early && d->version >= 12030
                          ? d->cuLaunchKernelEx(&shape, function, parameters, NULL)
                          : d->cuLaunchKernel(function, shape.gridDimX, 1, 1, call->threads, 1, 1,
                                              call->shared_bytes, stream, parameters, NULL);
    return driver_check(d, result, "launch a kernel", error);
}

static bool multiply(Device *device, const Product *product, Scratch *scratch, void *stream,
                     Error *error) {
    return blas_multiply(((Gpu *)device)->blas, product, scratch, stream, error);
}

static bool convolve(Device *device, const Convolution *convolution, Scratch *scratch, void *stream,
                     Error *error) {
    return dnn_convolve(&((Gpu *)device)->dnn, convolution, scratch, stream, error);
}

static void *allocate(Device *device, size_t bytes, void *stream, Error *error) {
    const Driver *d = driver_of(device);
    CUdeviceptr memory = 0;
    bool done =
        driver_check(d, d->cuMemAllocAsync(&memory, bytes ? bytes : 1, stream), "allocate", error);
    return done ? (void *)(uintptr_t)memory : NULL; // NOLINT(performance-no-int-to-ptr)
}

static void release(Device *device, void *memory, void *stream) {
    driver_of(device)->cuMemFreeAsync((uintptr_t)memory, stream);
}

static void *reserve(Device *device, size_t bytes) {
    CUdeviceptr memory = 0;
    bool done = driver_of(device)->cuMemAlloc(&memory, bytes ? bytes : 1) == CUDA_SUCCESS;
    return done ? (void *)(uintptr_t)memory : NULL; // NOLINT(performance-no-int-to-ptr)
}

static void give_back(Device *device, void *memory) {
    driver_of(device)->cuMemFree((uintptr_t)memory);
}

static bool queue_copy(Device *device, void *to, const void *from, size_t bytes, void *stream,
                       Error *error) {
    const Driver *d = driver_of(device);
    return driver_check(d, d->cuMemcpyDtoDAsync((uintptr_t)to, (uintptr_t)from, bytes, stream),
                        "copy", error);
}

/* The driver refuses to wait for a context while one of its streams is being captured. */
static bool copy(Device *device, void *to, const void *from, size_t bytes, Error *error) {
    const Driver *d = driver_of(device);
    pthread_mutex_lock(device->capturing);
    bool done =
        driver_check(d, d->synchronize(), "finish the GPU's work", error) &&
        driver_check(d, bytes ? d->cuMemcpy((uintptr_t)to, (uintptr_t)from, bytes) : CUDA_SUCCESS,
                     "copy", error) &&
        driver_check(d, d->synchronize(), "finish a copy", error);
    pthread_mutex_unlock(device->capturing);
    return done;
}

static bool identify(Device *device, void *stream, uint64_t *id) {
    const Driver *d = driver_of(device);
    CUstreamCaptureStatus status;
    unsigned long long number;
    if (!d->has_graphs || d->cuStreamIsCapturing(stream, &status) ||
        status != CU_STREAM_CAPTURE_STATUS_NONE || d->cuStreamGetId(stream, &number))
        return false;
    *id = number;
    return true;
}

/* In the relaxed mode other threads may go on allocating, pinning memory and querying events. */
static bool begin_capture(Device *device, Error *error) {
    const Driver *d = driver_of(device);
    return driver_check(
        d, d->cuStreamBeginCapture(device->side_stream, CU_STREAM_CAPTURE_MODE_RELAXED),
        "begin a capture", error);
}

static void *end_capture(Device *device, Error *error) {
    const Driver *d = driver_of(device);
    CUgraph graph;
    CUgraphExec ready = NULL;
    if (!driver_check(d, d->cuStreamEndCapture(device->side_stream, &graph), "end a capture",
                      error))
        return NULL;
    bool done = driver_check(d, d->cuGraphInstantiateWithFlags(&ready, graph, 0),
                             "build a CUDA graph", error);
    d->cuGraphDestroy(graph);
    return done ? ready : NULL;
}

static bool replay(Device *device, void *graph, void *stream, Error *error) {
    const Driver *d = driver_of(device);
    return driver_check(d, d->cuGraphLaunch(graph, stream), "launch a CUDA graph", error);
}

static void forget(Device *device, void *graph) {
    driver_of(device)->cuGraphExecDestroy(graph);
}

static void *mark(Device *device, void *stream) {
    const Driver *d = driver_of(device);
    CUevent event;
    if (d->cuEventCreate(&event, CU_EVENT_DEFAULT))
        return NULL;
    if (d->cuEventRecord(event, stream) == CUDA_SUCCESS)
        return event;
    d->cuEventDestroy(event);
    return NULL;
}

static bool has_reached(Device *device, void *event) {
    return driver_of(device)->cuEventQuery(event) != CUDA_ERROR_NOT_READY;
}

static double seconds_between(Device *device, void *start, void *end) {
    float milliseconds;
    return driver_of(device)->elapsed_time(&milliseconds, start, end) ? -1 : milliseconds / 1e3;
}

static void unmark(Device *device, void *event) {
    driver_of(device)->cuEventDestroy(event);
}

static bool open_gpu(Gpu *gpu, int ordinal, Error *error) {
    int major = 0, minor = 0;
    if (!driver_check(&gpu->driver, gpu->driver.cuDeviceGet(&gpu->gpu, ordinal), "find the GPU",
                      error))
        return false;
    gpu->driver.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                                     gpu->gpu);
    gpu->driver.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                                     gpu->gpu);
    snprintf(gpu->base.target, sizeof gpu->base.target, "sm_%d%d", major % 100, minor % 10);
    if (gpu->driver.has_graphs)
        gpu->driver.cuDeviceGetName(gpu->base.card, sizeof gpu->base.card - 1, gpu->gpu);
    return driver_check(&gpu->driver, gpu->driver.cuDevicePrimaryCtxRetain(&gpu->context, gpu->gpu),
                        "open the GPU", error);
}

static bool open_side_stream(Gpu *gpu, Error *error) {
    CUstream stream = NULL;
    if (!enter(&gpu->base, error))
        return false;
    driver_check(&gpu->driver, gpu->driver.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING),
                 "make a stream", error);
    leave(&gpu->base);
    return (gpu->base.side_stream = stream);
}

Device *device_open_cuda(int ordinal, Error *error) {
    static const DeviceMethods methods = {
        enter,     leave,      close_gpu, load,        unload,          lend,
        launch,    multiply,   convolve,  allocate,    release,         reserve,
        give_back, queue_copy, copy,      identify,    begin_capture,   end_capture,
        replay,    forget,     mark,      has_reached, seconds_between, unmark};
    enum { LOCKS = 64 };
    static pthread_mutex_t locks[LOCKS] = {[0 ... LOCKS - 1] = PTHREAD_MUTEX_INITIALIZER};
    Gpu *gpu = calloc(1, sizeof *gpu);
    Blas *blas = blas_new();
    if (!gpu || !blas) {
        error_set(error, ERROR_MEMORY, "out of memory");
    } else if (driver_open(&gpu->driver, error) && open_gpu(gpu, ordinal, error)) {
        gpu->base.methods = &methods;
        gpu->modules.driver = &gpu->driver;
        gpu->blas = blas;
        gpu->dnn.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
        gpu->base.sharing = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
        gpu->base.capturing = &locks[(size_t)ordinal % LOCKS];
        if (!gpu->driver.has_graphs || open_side_stream(gpu, error))
            return &gpu->base;
        close_gpu(&gpu->base);
        return NULL;
    }
    if (blas)
        blas_free(blas);
    free(gpu);
    return NULL;
}
