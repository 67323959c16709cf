/* gcd.h's devices and programs. */
#include "client/lib/api.h"

#include <stdlib.h>

#include "build_info.h"
#include "client/lib/program.h"

_Static_assert(GCD_MAX_RANK == MAX_RANK && (int)GCD_F64 == F64 &&
                   (int)GCD_SYSTEM_FAILED == ERROR_SYSTEM,
               "gcd.h repeats these numbers");

Error *api_error(void) {
    static _Thread_local Error last;
    return &last;
}

gcd_status api_status(bool done) {
    return done ? GCD_OK : (gcd_status)api_error()->code;
}

const char *gcd_version(void) {
    return GCD_VERSION;
}

const char *gcd_last_error(void) {
    return api_error()->message;
}

gcd_status gcd_device_open(int ordinal, gcd_device **device) {
    *device = ordinal == GCD_EMULATOR ? device_open_emulator(api_error())
                                      : device_open_cuda(ordinal, api_error());
    return api_status(*device);
}

void gcd_device_close(gcd_device *device) {
    if (device)
        device->methods->close(device);
}

const char *gcd_device_target(const gcd_device *device) {
    return device->target;
}

/* Waiting puts the allocation, which is in the default stream's order, before work on any stream.
 */
gcd_status gcd_device_alloc(gcd_device *device, size_t bytes, void **memory) {
    *memory = NULL;
    if (!device->methods->enter(device, api_error()))
        return api_status(false);
    *memory = device->methods->allocate(device, bytes, NULL, api_error());
    bool done = *memory && device->methods->copy(device, NULL, NULL, 0, api_error());
    device->methods->leave(device);
    return api_status(done);
}

void gcd_device_free(gcd_device *device, void *memory) {
    Error ignored;
    if (!memory || !device->methods->enter(device, &ignored))
        return;
    device->methods->copy(device, NULL, NULL, 0, &ignored);
    device->methods->release(device, memory, NULL);
    device->methods->leave(device);
}

gcd_status gcd_device_write(gcd_device *device, void *to, const void *from, size_t bytes) {
    if (!device->methods->enter(device, api_error()))
        return api_status(false);
    bool done = device->methods->copy(device, to, from, bytes, api_error());
    device->methods->leave(device);
    return api_status(done);
}

gcd_status gcd_device_read(gcd_device *device, void *to, const void *from, size_t bytes) {
    return gcd_device_write(device, to, from, bytes);
}

gcd_tensor gcd_tensor_of(void *data, gcd_dtype dtype, int rank, const int64_t *sizes) {
    gcd_tensor tensor = {data, dtype, rank};
    uint64_t stride = 1;
    for (int d = rank <= MAX_RANK ? rank - 1 : -1; d >= 0; d--) {
        tensor.sizes[d] = sizes[d];
        tensor.strides[d] = (int64_t)stride;
        stride *= (uint64_t)sizes[d];
    }
    return tensor;
}

gcd_status gcd_compile(gcd_device *device, const gcd_graph *graph, gcd_program **program) {
    ProgramSpec spec = {.device = device, .options = GCD__OPTIONS__INIT};
    char *text = api_graph_text(graph, &spec.length);
    spec.text = text;
    *program = text ? program_new(&spec, api_error()) : NULL;
    free(text);
    return api_status(*program);
}

void gcd_program_free(gcd_program *program) {
    if (program)
        program_free(program);
}
