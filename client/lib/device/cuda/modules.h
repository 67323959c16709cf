/* The kernels that are loaded on one GPU, whose context must be current. A kernel stays loaded as
 * long as its program lives, or any CUDA graph that a user has captured it into. */
#pragma once

#include "client/lib/device/cuda/driver.h"
#include "client/lib/device/device.h"

typedef struct {
    const Driver *driver;
    struct Module *_Atomic orphans; /* their programs are gone, and some graph was not */
} Modules;

/* These three are the Device's methods. */
bool modules_load(Modules *modules, Bytes binary, const char *name, const char *nvrtc,
                  LoadedKernel *kernel, Error *error);
void modules_unload(Modules *modules, LoadedKernel kernel);
bool modules_lend(const Modules *modules, const LoadedKernel *kernels, size_t count, void *stream,
                  Error *error);
/* What a graph still needs is left to go with the context. */
void modules_close(Modules *modules);
