/* The functions of NVIDIA's driver that gcd uses. It is opened at run time, so gcd loads without
 * one.
 */
#pragma once

#include <cuda.h>

#include "common/error.h"

// clang-format off
#define DRIVER_FUNCTIONS(X) \
    X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuDeviceGet) X(cuDeviceGetAttribute) \
    X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) X(cuCtxPushCurrent) \
    X(cuCtxPopCurrent) X(cuModuleLoadData) X(cuModuleGetFunction) X(cuModuleUnload) \
    X(cuLaunchKernel) X(cuMemAllocAsync) X(cuMemFreeAsync) X(cuMemcpy)
/* A driver without these is too old for any kernel, which loading one says in plainer words. */
#define DRIVER_GRAPH_FUNCTIONS(X) \
    X(cuMemAlloc) X(cuMemFree) X(cuMemcpyDtoDAsync) X(cuStreamCreate) X(cuStreamDestroy) \
    X(cuStreamGetId) X(cuStreamIsCapturing) X(cuStreamBeginCapture) X(cuStreamEndCapture) \
    X(cuThreadExchangeStreamCaptureMode) X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) \
    X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuUserObjectCreate) X(cuGraphRetainUserObject) \
    X(cuEventCreate) X(cuEventRecord) X(cuEventQuery) X(cuEventDestroy) X(cuLaunchKernelEx) \
    X(cuFuncSetAttribute) X(cuTensorMapEncodeTiled) X(cuDeviceGetName)
// clang-format on

typedef struct {
    int version; /* 13000 for CUDA 13.0 */
    bool has_graphs;
#define X(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    DRIVER_FUNCTIONS(X)
    DRIVER_GRAPH_FUNCTIONS(X)
#undef X
    /* These are in the forms that every driver for CUDA 12 has, whatever cuda.h's are. */
    CUresult (*synchronize)(void);
    CUresult (*elapsed_time)(float *milliseconds, CUevent, CUevent);
    CUresult (*get_capture)(CUstream, CUstreamCaptureStatus *, cuuint64_t *id, CUgraph *,
                            const CUgraphNode **dependencies, size_t *count);
} Driver;

bool driver_open(Driver *driver, Error *error);
/* `what` follows "cannot". */
bool driver_check(const Driver *driver, CUresult result, const char *what, Error *error);
