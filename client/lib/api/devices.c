/* gcd.h's devices and programs. */
#include "client/lib/api/api.h"

#include <stdlib.h>

#include "build_info.h"
#include "client/lib/run/replay/replayer.h"

_Static_assert(GCD_MAX_RANK == MAX_RANK && (int)GCD_E5M2 == E5M2 &&
                   (int)GCD_SYSTEM_FAILED == ERROR_SYSTEM,
               "gcd.h repeats these numbers");

const char *gcd_version(void) {
    return GCD_VERSION;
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

/* Parameters are the static inputs, in backward too where it has them as they are. */
static void find_static_inputs(void *context) {
    Program *program = context;
    const Graph *graph = program->source.graph;
    const Plan *forward = program_plan(program, FORWARD),
               *backward = program_plan(program, BACKWARD);
    bool *given = program->is_static[FORWARD] = NEW_ARRAY(&program->arena, bool, graph->n_inputs);
    for (size_t i = 0; i < graph->n_inputs; i++)
        given[i] = graph->inputs[i]->role == GCD__INPUT__ROLE__REQUIRES_GRAD;
    program->is_static[BACKWARD] =
        NEW_ARRAY(&program->arena, bool, backward ? backward->n_inputs : 0);
    for (size_t i = 0, saved = program_saved(program); backward && i < saved; i++) {
        const Output *output = forward->outputs[forward->n_outputs - saved + i];
        program->is_static[BACKWARD][i] =
            output->kind == GCD__OUTPUT__KIND__INPUT && given[output->origin];
    }
}

bool api_add_replayer(Program *program, ReplayMode mode) {
    program->replayer = replayer_new(program->device, mode, DEFAULT_RERECORD_LIMIT, NULL);
    return program->replayer ? arena_try(&program->arena, find_static_inputs, program, api_error())
                             : error_set(api_error(), ERROR_MEMORY, "out of memory");
}

gcd_status gcd_compile(gcd_device *device, const gcd_graph *graph, gcd_program **program) {
    ProgramSpec spec = {.device = device, .options = GCD__OPTIONS__INIT};
    ReplayMode mode;
    char *text =
        replayer_default_mode(&mode, api_error()) ? api_graph_text(graph, &spec.length) : NULL;
    spec.text = text;
    *program = text ? program_new(&spec, api_error()) : NULL;
    free(text);
    if (*program && !api_add_replayer(*program, mode)) {
        gcd_program_free(*program);
        *program = NULL;
    }
    return api_status(*program);
}

void gcd_program_free(gcd_program *program) {
    if (!program)
        return;
    replayer_free(program->replayer);
    program_free(program);
}
