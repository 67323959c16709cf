/* gcd.h's runs, forward and backward. Without a host, a plan's outputs are the graph's and then the
 * saved ones. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/api/api.h"
#include "client/lib/host/plain.h"
#include "client/lib/run/replay/replayer.h"
#include "common/log.h"
#include "common/plan/plan.h"

struct gcd_tape {
    Program *program;
    Tensor tensors[]; /* backward's inputs, and room for its outputs */
};

static bool import_tensor(const gcd_tensor *given, const char *role, size_t position,
                          Tensor *tensor) {
    if ((given->dtype && !dtype_is_valid((int)given->dtype)) || given->rank < 0 ||
        given->rank > MAX_RANK)
        return error_set(api_error(), ERROR_INVALID, "%s %zu has dtype %d and rank %d", role,
                         position, given->dtype, given->rank);
    *tensor = (Tensor){{given->data}, (DType)given->dtype, given->rank};
    memcpy(tensor->sizes, given->sizes, sizeof tensor->sizes);
    memcpy(tensor->strides, given->strides, sizeof tensor->strides);
    return true;
}

static gcd_tensor export_tensor(const Tensor *tensor, bool owned) {
    gcd_tensor given = {tensor_data(tensor), (gcd_dtype)tensor->dtype, tensor->rank,
                        .owned = owned ? tensor->memory.data : NULL};
    memcpy(given.sizes, tensor->sizes, sizeof given.sizes);
    memcpy(given.strides, tensor->strides, sizeof given.strides);
    return given;
}

static bool check_counts(const Program *program, size_t inputs, size_t outputs) {
    const Graph *graph = program->source.graph;
    return (inputs == graph->n_inputs && outputs == graph->n_outputs) ||
           error_set(api_error(), ERROR_INVALID,
                     "the graph has %zu inputs and %zu outputs, not %zu and %zu", graph->n_inputs,
                     graph->n_outputs, inputs, outputs);
}

static bool run(Program *program, Invocation *call, void *stream) {
    PlainHost host = host_plain(program->device, stream);
    call->replayer = program->replayer;
    call->is_static = program->is_static[call->direction];
    bool done = program_run(program, &host.base, call, api_error());
    int input = -1;
    const char *reason = call->gave_up ? replayer_reason(program->replayer, &input) : NULL;
    if (reason && input >= 0 && call->direction == FORWARD)
        log_line(LOG_WARNING, "no more CUDA graphs for a program: %s (input %d)", reason, input);
    else if (reason)
        log_line(LOG_WARNING, "no more CUDA graphs for a program: %s", reason);
    return done;
}

static gcd_tape *new_tape(Program *program) {
    const Plan *plan = program_plan(program, BACKWARD);
    gcd_tape *tape =
        calloc(1, sizeof *tape + (plan ? plan->n_inputs + plan->n_outputs : 0) * sizeof(Tensor));
    if (tape)
        tape->program = program;
    return tape;
}

void gcd_tape_free(gcd_tape *tape, void *stream) {
    Device *device = tape ? tape->program->device : NULL;
    Error ignored;
    if (device && program_saved(tape->program) && device->methods->enter(device, &ignored)) {
        for (size_t i = 0; i < program_saved(tape->program); i++)
            if (tape->tensors[i].memory.handle)
                device->methods->release(device, tape->tensors[i].memory.handle, stream);
        device->methods->leave(device);
    }
    free(tape);
}

gcd_status gcd_forward(gcd_program *program, const gcd_tensor *inputs, size_t input_count,
                       gcd_tensor *outputs, size_t output_count, gcd_tape **tape, void *stream) {
    *tape = NULL;
    if (!check_counts(program, input_count, output_count))
        return api_status(false);
    Tensor *tensors =
        calloc(input_count + program_plan(program, FORWARD)->n_outputs + 1, sizeof *tensors);
    gcd_tape *made = tensors ? new_tape(program) : NULL;
    if (!made) {
        free(tensors);
        return api_status(error_set(api_error(), ERROR_MEMORY, "out of memory"));
    }
    bool done = true;
    for (size_t i = 0; done && i < input_count; i++)
        done = import_tensor(&inputs[i], "input", i, &tensors[i]);
    Invocation call = {FORWARD, tensors, input_count, tensors + input_count};
    if ((done = done && run(program, &call, stream))) {
        for (size_t i = 0; i < output_count; i++)
            outputs[i] = export_tensor(&call.outputs[i],
                                       call.plan->outputs[i]->kind == GCD__OUTPUT__KIND__FRESH);
        program_take_saved(program, &call, made->tensors);
        *tape = made;
    } else {
        free(made);
    }
    free(tensors);
    return api_status(done);
}

gcd_status gcd_run(gcd_program *program, const gcd_tensor *inputs, size_t input_count,
                   gcd_tensor *outputs, size_t output_count, void *stream) {
    gcd_tape *tape;
    gcd_status status =
        gcd_forward(program, inputs, input_count, outputs, output_count, &tape, stream);
    gcd_tape_free(tape, stream);
    return status;
}

static bool run_backward(gcd_tape *tape, const gcd_tensor *incoming, gcd_tensor *gradients,
                         void *stream) {
    Program *program = tape->program;
    const Graph *graph = program->source.graph;
    Invocation call = {BACKWARD, tape->tensors, program_saved(program)};
    bool any = false;
    for (size_t i = 0; i < graph->n_outputs; i++) {
        if (!plan_is_differentiable(program_plan(program, FORWARD)->outputs[i]))
            continue;
        any |= incoming[i].dtype != GCD_SCALAR;
        Tensor *tensor = &tape->tensors[call.input_count++];
        if (incoming[i].dtype && !import_tensor(&incoming[i], "gradient", i, tensor))
            return false;
    }
    call.outputs = tape->tensors + call.input_count;
    if (any && !run(program, &call, stream))
        return false;
    for (size_t i = 0, next = 0; i < graph->n_inputs; i++) {
        bool has_one = any && graph->inputs[i]->role == GCD__INPUT__ROLE__REQUIRES_GRAD;
        gradients[i] = has_one ? export_tensor(&call.outputs[next++], true) : (gcd_tensor){0};
    }
    return true;
}

gcd_status gcd_backward(gcd_tape *tape, const gcd_tensor *output_gradients, size_t output_count,
                        gcd_tensor *input_gradients, size_t input_count, void *stream) {
    bool done = check_counts(tape->program, input_count, output_count) &&
                run_backward(tape, output_gradients, input_gradients, stream);
    gcd_tape_free(tape, stream);
    return api_status(done);
}
