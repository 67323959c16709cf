/* PyTorch as a plan's host. A Memory's handle is an AtenTensorHandle. */
#pragma once

#include "client/lib/host.h"
#include "client/lib/shim.h"

typedef struct {
    Host base;
    const Shim *shim;
    int ordinal;
} TorchHost;

/* On the thread's current stream. The caller adds what needs Python. */
bool torch_host(TorchHost *host, const Shim *shim, int ordinal, Error *error);

bool torch_describe(const TorchHost *host, void *handle, Tensor *tensor, Error *error);
/* A new handle for a view of the tensor's memory, or NULL. */
void *torch_view(const TorchHost *host, const Tensor *tensor, Error *error);
/* Host.adopt for each of the call's results. It consumes all the handles, even if it fails. */
bool torch_adopt_all(TorchHost *host, Handle *handles, HostCall *call, Error *error);
void torch_drop(const TorchHost *host, void *handle);
/* Host.library */
bool torch_library(Host *host, const Gcd__Library *op, HostCall *call, Error *error);
