/* Walks a plan. Buffers are the only things held, and whatever happens they are all released or
 * handed to the caller. */
#include "client/lib/conditions.h"

typedef struct {
    Arena arena;
    Program *program;
    Host *host;
    Invocation *call;
    Fit fit;
    const Plan *plan;
    Memory *buffers;
    const Step *step; /* the one that is running */
    Scratch scratch;
    Memory scratch_memory;
    Error cause;
} Run;

static void require(Run *r, bool done) {
    if (!done)
        arena_raise(&r->arena, &r->cause);
}

static int64_t value_of(const Run *r, Size size) {
    return size_value(size, r->fit.values);
}

static void resolve(const Run *r, const View *view, Tensor *tensor) {
    tensor->memory = r->buffers[view->buffer];
    tensor_of_type(tensor, view->type, r->fit.values);
}

static void release(Run *r, Memory *memory) {
    if (memory->handle)
        r->host->release(r->host, *memory);
    *memory = (Memory){0};
}

/* Returns how many there are. */
static size_t fill_parameters(const Run *r, const Gcd__Part *part, uint64_t *words) {
    for (size_t i = 0; i < part->n_buffers; i++)
        words[i] = (uintptr_t)r->buffers[part->buffers[i]].data;
    for (size_t i = 0; i < part->n_integers; i++)
        words[part->n_buffers + i] = (uint64_t)value_of(r, part->integers[i]);
    return part->n_buffers + part->n_integers;
}

static void run_launch(Run *r, const Gcd__Launch *launch) {
    Device *device = r->program->device;
    uint64_t words[MAX_TABLE_WORDS];
    void *parameters[MAX_PARAMETERS];
    size_t used = 0;
    int64_t blocks = 0;
    for (size_t k = 0; k < launch->n_parts; k++) {
        if (launch->capacity)
            words[used++] = (uint64_t)blocks;
        used += fill_parameters(r, launch->parts[k], words + used);
        int64_t more = value_of(r, launch->parts[k]->blocks);
        if (more > INT32_MAX - blocks)
            arena_fail(&r->arena, ERROR_UNSUPPORTED, "a kernel needs over 2^31 blocks");
        blocks += more > 0 ? more : 0;
    }
    size_t row = 1 + launch->parts[0]->n_buffers + launch->parts[0]->n_integers;
    for (size_t i = used; i < row * launch->capacity; i++)
        words[i] = UINT64_MAX;
    for (size_t i = 0; i < (launch->capacity ? 1 : used); i++)
        parameters[i] = &words[i];
    require(r, !blocks || device->methods->launch(device, r->fit.variant->kernels[launch->kernel],
                                                  blocks, launch->threads, parameters,
                                                  r->host->stream, &r->cause));
}

static void *take_scratch(Scratch *scratch, size_t bytes, Error *error) {
    Run *r = (Run *)((char *)scratch - offsetof(Run, scratch));
    return r->host->allocate(r->host, U8, (int64_t)bytes, &r->scratch_memory, error)
               ? r->scratch_memory.data
               : NULL;
}

static Matrix matrix_of(const Tensor *t) {
    return (Matrix){tensor_data(t), t->strides[0], t->strides[1], t->strides[2]};
}

static void run_matmul(Run *r, const Gcd__Matmul *matmul) {
    Device *device = r->program->device;
    Tensor a, b, bias, out;
    resolve(r, matmul->a, &a);
    resolve(r, matmul->b, &b);
    resolve(r, matmul->out, &out);
    if (matmul->bias)
        resolve(r, matmul->bias, &bias);
    Product product = {out.dtype,
                       out.sizes[0],
                       out.sizes[1],
                       out.sizes[2],
                       a.sizes[2],
                       matrix_of(&a),
                       matrix_of(&b),
                       matmul->bias ? tensor_data(&bias) : NULL,
                       tensor_data(&out),
                       matmul->tf32,
                       matmul->reduced_precision_sums};
    require(r, !tensor_span(&out) || device->methods->multiply(device, &product, &r->scratch,
                                                               r->host->stream, &r->cause));
    release(r, &r->scratch_memory);
}

static HostCall prepare_call(Run *r, View **operands, size_t operand_count, View **results,
                             size_t result_count) {
    if (!r->host->opaque)
        arena_fail(&r->arena, ERROR_UNSUPPORTED, "this step needs PyTorch");
    HostCall call = {NEW_ARRAY(&r->arena, Tensor, operand_count),
                     NEW_ARRAY(&r->arena, Tensor, result_count), .operand_count = operand_count,
                     .result_count = result_count};
    for (size_t i = 0; i < operand_count; i++)
        resolve(r, operands[i], &call.operands[i]);
    for (size_t i = 0; i < result_count; i++)
        resolve(r, results[i], &call.results[i]);
    return call;
}

static void run_library(Run *r, const Gcd__Library *op) {
    HostCall call = prepare_call(r, op->operands, op->n_operands, op->results, op->n_results);
    require(r, r->host->library(r->host, op, &call, &r->cause));
    for (size_t i = 0; i < op->n_results; i++)
        r->buffers[op->results[i]->buffer] = call.results[i].memory;
}

static void run_opaque(Run *r, const Gcd__Opaque *op) {
    HostCall call = prepare_call(r, op->operands, op->n_operands, op->results, op->n_results);
    for (size_t i = 0; i < op->n_scalars; i++)
        APPEND(&r->arena, call.scalars, call.scalar_count, value_of(r, op->scalars[i]));
    require(r, r->host->opaque(r->host, r->step->call, &call, &r->cause));
    for (size_t i = 0; i < op->n_results; i++)
        r->buffers[op->results[i]->buffer] = call.results[i].memory;
}

static void run_step(Run *r, const Step *step) {
    const Gcd__Buffer *buffer;
    switch (step->kind_case) {
    case GCD__STEP__KIND_ALLOCATE:
        buffer = r->plan->buffers[step->allocate];
        require(r, r->host->allocate(r->host, (DType)buffer->dtype, value_of(r, buffer->elements),
                                     &r->buffers[step->allocate], &r->cause));
        break;
    case GCD__STEP__KIND_FREE:
        release(r, &r->buffers[step->free]);
        if (step->free < r->call->input_count)
            r->call->inputs[step->free].memory.handle = NULL;
        break;
    case GCD__STEP__KIND_LAUNCH: run_launch(r, step->launch); break;
    case GCD__STEP__KIND_MATMUL: run_matmul(r, step->matmul); break;
    case GCD__STEP__KIND_LIBRARY: run_library(r, step->library); break;
    default: run_opaque(r, step->opaque);
    }
}

static void walk(void *context) {
    Run *r = context;
    r->fit = conditions_fit(&r->arena, r->program, r->host, r->call);
    r->plan = r->call->plan = r->fit.plan;
    r->buffers = NEW_ARRAY(&r->arena, Memory, r->plan->n_buffers);
    for (size_t i = 0; i < r->call->input_count; i++)
        r->buffers[i] = r->call->inputs[i].memory;
    for (size_t i = 0; i < r->plan->n_steps; i++)
        run_step(r, r->step = r->plan->steps[i]);
}

static void describe_outputs(const Run *r, Tensor *outputs) {
    for (size_t i = 0; i < r->plan->n_outputs; i++) {
        const Gcd__Output *output = r->plan->outputs[i];
        if (output->kind == GCD__OUTPUT__KIND__SCALAR)
            outputs[i] = (Tensor){.sizes = {value_of(r, output->scalar)}};
        else if (output->kind == GCD__OUTPUT__KIND__NONE)
            outputs[i] = (Tensor){0};
        else
            resolve(r, output->view, &outputs[i]);
    }
}

static void abandon(Run *r, Error *error) {
    release(r, &r->scratch_memory);
    for (size_t i = r->call->input_count; r->buffers && i < r->plan->n_buffers; i++)
        release(r, &r->buffers[i]);
    const Graph *graph = r->program->source.graph;
    if (r->step && r->step->call < graph->n_calls) {
        error_wrap(error, "node %u (%s)", r->step->call, graph->calls[r->step->call]->op);
        error->call = (int)r->step->call;
    }
}

bool program_run(Program *program, Host *host, Invocation *call, Error *error) {
    Device *device = program->device;
    Run r = {{0}, program, host, call, .scratch = {take_scratch}};
    if (!device->methods->enter(device, error))
        return false;
    bool done = arena_try(&r.arena, walk, &r, error);
    if (done)
        describe_outputs(&r, call->outputs);
    else
        abandon(&r, error);
    device->methods->leave(device);
    call->began = r.step;
    arena_free(&r.arena);
    return done;
}

void program_take_saved(const Program *program, const Invocation *forward, Tensor *inputs) {
    size_t saved = program_saved(program), first = forward->plan->n_outputs - saved;
    for (size_t i = 0; i < saved; i++) {
        inputs[i] = forward->outputs[first + i];
        if (forward->plan->outputs[first + i]->kind != GCD__OUTPUT__KIND__FRESH)
            inputs[i].memory.handle = NULL;
        forward->outputs[first + i].memory.handle = NULL;
    }
}
