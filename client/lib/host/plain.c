#include "client/lib/host/plain.h"

#include <inttypes.h>
#include <stdlib.h>

static bool allocate(Host *host, DType dtype, int64_t elements, Memory *memory, Error *error) {
    Device *device = ((PlainHost *)host)->device;
    size_t bytes;
    if (__builtin_mul_overflow(elements, dtype_info(dtype)->bytes, &bytes))
        return error_set(error, ERROR_MEMORY, "cannot allocate %" PRId64 " elements", elements);
    memory->handle = memory->data = device->methods->allocate(device, bytes, host->stream, error);
    return memory->data;
}

static void release(Host *host, Memory memory) {
    Device *device = ((PlainHost *)host)->device;
    device->methods->release(device, memory.data, host->stream);
}

typedef struct {
    Workspace base;
    Device *device;
} PlainWorkspace;

/* The stream that used it may be gone by now. */
static void free_workspace(Workspace *workspace) {
    Device *device = ((PlainWorkspace *)workspace)->device;
    device->methods->give_back(device, workspace->data);
    free(workspace);
}

static Workspace *reserve(Host *host, size_t bytes) {
    Device *device = ((PlainHost *)host)->device;
    PlainWorkspace *made = malloc(sizeof *made);
    void *data = made ? device->methods->reserve(device, bytes) : NULL;
    if (!data) {
        free(made);
        return NULL;
    }
    *made = (PlainWorkspace){{data, free_workspace}, device};
    return &made->base;
}

PlainHost host_plain(Device *device, void *stream) {
    return (PlainHost){{stream, allocate, release, reserve}, device};
}
