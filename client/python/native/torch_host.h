/* PyTorch as a plan's host. A Memory's handle is an AtenTensorHandle. */
#pragma once

#include "client/lib/host/host.h"
#include "client/python/native/shim.h"

typedef struct {
    Host base;
    const Shim *shim;
    int ordinal;
    void *guard;
} TorchHost;

/* On the thread's current stream. The caller adds what needs Python. */
bool torch_host(TorchHost *host, const Shim *shim, int ordinal, Error *error);
/* In between, this is PyTorch's current device. PyTorch may remember another without the driver's
 * knowing, and would then go back to that one in the middle of a plan. */
bool torch_enter(TorchHost *host, Error *error);
void torch_leave(TorchHost *host);

bool torch_describe(const TorchHost *host, void *handle, Tensor *tensor, Error *error);
/* A new handle for a view of the tensor's memory, or NULL. */
void *torch_view(const TorchHost *host, const Tensor *tensor, Error *error);
/* Host.adopt for each of the call's results. It consumes all the handles, even if it fails. */
bool torch_adopt_all(TorchHost *host, Handle *handles, HostCall *call, Error *error);
void torch_drop(const TorchHost *host, void *handle);
/* Host.allocate, Host.part and Host.library */
bool torch_allocate(Host *host, DType dtype, int64_t elements, Memory *memory, Error *error);
bool torch_part(Host *host, const Tensor *tensor, Memory *memory, Error *error);
bool torch_library(Host *host, const Gcd__Library *op, HostCall *call, Error *error);
