#include "client/lib/device/cuda/driver.h"

#include <dlfcn.h>

#include "client/lib/device/device.h"

/* cuda.h renames some functions to their current versions, which takes a second expansion. */
#define QUOTE(name) #name
#define SYMBOL(name) QUOTE(name)

bool driver_check(const Driver *driver, CUresult result, const char *what, Error *error) {
    const char *cause = NULL;
    if (result == CUDA_SUCCESS)
        return true;
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return error_set(error, ERROR_MEMORY, GPU_IS_FULL " The driver cannot %s", what);
    driver->cuGetErrorString(result, &cause);
    return error_set(error, ERROR_DEVICE, "cannot %s: %s (CUDA error %d)", what,
                     cause ? cause : "unknown", result);
}

bool driver_open(Driver *d, Error *error) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    bool complete = library && (d->synchronize = dlsym(library, "cuCtxSynchronize"));
#define X(name) complete = complete && (d->name = dlsym(library, SYMBOL(name)));
    DRIVER_FUNCTIONS(X)
#undef X
    if (!complete)
        return error_set(error, ERROR_DEVICE, "no usable NVIDIA driver: %s", dlerror());
    d->has_graphs = (d->get_capture = dlsym(library, "cuStreamGetCaptureInfo_v2")) &&
                    (d->elapsed_time = dlsym(library, "cuEventElapsedTime"));
#define X(name) d->has_graphs = d->has_graphs && (d->name = dlsym(library, SYMBOL(name)));
    DRIVER_GRAPH_FUNCTIONS(X)
#undef X
    return driver_check(d, d->cuInit(0), "start the NVIDIA driver", error) &&
           driver_check(d, d->cuDriverGetVersion(&d->version), "ask the driver's version", error);
}
