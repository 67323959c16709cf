/* A user's graph holds its modules through a CUDA user object. The driver says when that has gone,
 * on a thread that may not call it back, so the unloading waits for the next load or unload. */
#include "client/lib/device/cuda/modules.h"

#include <stdlib.h>

typedef struct Module {
    CUmodule handle;
    atomic_size_t holders; /* its program or the orphans' list, and each loan */
    struct Module *next;
} Module;

static void let_go(Module *module) {
    if (--module->holders == 0)
        free(module);
}

static void add_orphan(Modules *modules, Module *module) {
    module->next = modules->orphans;
    while (!atomic_compare_exchange_weak(&modules->orphans, &module->next, module))
        continue;
}

static void unload_unused(Modules *modules) {
    for (Module *module = atomic_exchange(&modules->orphans, NULL), *next; module; module = next) {
        next = module->next;
        if (module->holders > 1) {
            add_orphan(modules, module);
        } else {
            modules->driver->cuModuleUnload(module->handle);
            free(module);
        }
    }
}

/* Asking for the function makes the driver load it now. A lazy load at the first launch could
 * deadlock with a collective that is waiting for that launch. */
bool modules_load(Modules *modules, Bytes binary, const char *name, const char *nvrtc,
                  LoadedKernel *kernel, Error *error) {
    const Driver *d = modules->driver;
    int major = d->version / 1000, minor = d->version % 1000 / 10;
    if (major < strtol(nvrtc, NULL, 10))
        return error_set(error, ERROR_DEVICE,
                         "the NVIDIA driver supports CUDA %d.%d, which is too old for kernels from "
                         "NVRTC %.16s: update the driver, or set GCD_NVRTC_DIR to an NVRTC %d",
                         major, minor, nvrtc, major);
    unload_unused(modules);
    CUmodule handle;
    CUfunction function;
    if (!driver_check(d, d->cuModuleLoadData(&handle, binary.data), "load a kernel", error))
        return error_wrap(error, "NVRTC %.16s with a driver for CUDA %d.%d", nvrtc, major, minor);
    bool found =
        driver_check(d, d->cuModuleGetFunction(&function, handle, name), "find a kernel", error);
    Module *module = found ? malloc(sizeof *module) : NULL;
    if (!module) {
        d->cuModuleUnload(handle);
        return found && error_set(error, ERROR_MEMORY, "out of memory");
    }
    *module = (Module){handle, 1};
    *kernel = (LoadedKernel){module, function};
    return true;
}

void modules_unload(Modules *modules, LoadedKernel kernel) {
    add_orphan(modules, kernel.module);
    unload_unused(modules);
}

/* A loan is a list of modules that ends in NULL. */
static void end_loan(void *loan) {
    for (Module **module = loan; *module; module++)
        let_go(*module);
    free(loan);
}

bool modules_lend(const Modules *modules, const LoadedKernel *kernels, size_t count, void *stream,
                  Error *error) {
    const Driver *d = modules->driver;
    CUstreamCaptureStatus status;
    CUgraph graph;
    if (!d->has_graphs || d->get_capture(stream, &status, NULL, &graph, NULL, NULL) ||
        status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return true;
    Module **loan = calloc(count + 1, sizeof(Module *));
    if (!loan)
        return error_set(error, ERROR_MEMORY, "out of memory");
    for (size_t i = 0; i < count; i++)
        (loan[i] = kernels[i].module)->holders++;
    /* If the graph will not take the loan, it never ends, which is safe. */
    CUuserObject object;
    if (!d->cuUserObjectCreate(&object, loan, end_loan, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC))
        d->cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    return true;
}

void modules_close(Modules *modules) {
    unload_unused(modules);
    for (Module *module = modules->orphans, *next; module; module = next) {
        next = module->next;
        let_go(module);
    }
}
