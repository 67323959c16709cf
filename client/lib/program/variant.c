#include "client/lib/program/variant.h"

#include <stdlib.h>

bool variant_load(Variant *v, Device *device, Error *error) {
    if (!device->methods->enter(device, error))
        return false;
    while (v->loaded < v->artifact->n_kernels &&
           device->methods->load(device, v->compiled->binaries[v->loaded],
                                 v->artifact->kernels[v->loaded], v->compiled->nvrtc,
                                 &v->kernels[v->loaded], error))
        v->loaded++;
    device->methods->leave(device);
    return v->loaded == v->artifact->n_kernels;
}

void variant_free(Variant *v, Device *device) {
    Error ignored;
    if (v->loaded && device->methods->enter(device, &ignored)) {
        for (size_t i = 0; i < v->loaded; i++)
            device->methods->unload(device, v->kernels[i]);
        device->methods->leave(device);
    }
    arena_free(&v->arena);
    free(v);
}
