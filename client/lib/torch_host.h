/* PyTorch as a plan's host, through its stable C shim. Nothing here is built against PyTorch, so
 * one binary serves every release. A Memory's handle is an AtenTensorHandle. */
#pragma once

#include "client/lib/host.h"

typedef struct Shim Shim;

typedef struct {
    Host base;
    const Shim *shim;
    int ordinal;
} TorchHost;

/* `library` is the path of libtorch_cuda.so, or for the emulator libtorch_cpu.so. Free it with
 * free(). */
Shim *shim_open(const char *library, bool cuda, Error *error);
/* On the thread's current stream. The caller adds `opaque`. */
bool torch_host(TorchHost *host, const Shim *shim, int ordinal, Error *error);

bool torch_describe(const TorchHost *host, void *handle, Tensor *tensor, Error *error);
/* A new handle for a view of the tensor's memory, or NULL. */
void *torch_view(const TorchHost *host, const Tensor *tensor, Error *error);
/* Makes `handle`, which it consumes, the memory of a step's result. PyTorch's tracing can be wrong
 * about strides, so the data is copied if it is not laid out as the plan expects. */
bool torch_adopt(TorchHost *host, void *handle, Tensor *result, Error *error);
void torch_drop(const TorchHost *host, void *handle);
