#include "client/lib/walk.h"

void walk_require(Walk *w, bool done) {
    if (!done)
        arena_raise(w->arena, &w->cause);
}

static int64_t value_of(const Walk *w, Size size) {
    return size_value(size, w->fit.values);
}

void walk_resolve(const Walk *w, const View *view, Tensor *tensor) {
    tensor->memory = w->buffers[view->buffer];
    tensor_of_type(tensor, view->type, w->fit.values);
}

void walk_release(Walk *w, Memory *memory) {
    if (memory->handle)
        w->host->release(w->host, *memory);
    *memory = (Memory){0};
}

void walk_allocate(Walk *w, uint32_t number) {
    const Gcd__Buffer *buffer = w->fit.plan->buffers[number];
    walk_require(w, w->host->allocate(w->host, (DType)buffer->dtype, value_of(w, buffer->elements),
                                      &w->buffers[number], &w->cause));
}

void walk_free(Walk *w, uint32_t number) {
    walk_release(w, &w->buffers[number]);
    if (number < w->call->input_count)
        w->call->inputs[number].memory.handle = NULL;
}

/* Returns how many there are. */
static size_t fill_parameters(const Walk *w, const Gcd__Part *part, uint64_t *words) {
    for (size_t i = 0; i < part->n_buffers; i++)
        words[i] = (uintptr_t)w->buffers[part->buffers[i]].data;
    for (size_t i = 0; i < part->n_integers; i++)
        words[part->n_buffers + i] = (uint64_t)value_of(w, part->integers[i]);
    return part->n_buffers + part->n_integers;
}

static void run_launch(Walk *w, const Gcd__Launch *launch) {
    Device *device = w->device;
    uint64_t words[MAX_TABLE_WORDS];
    size_t used = 0;
    int64_t blocks = 0;
    for (size_t k = 0; k < launch->n_parts; k++) {
        if (launch->capacity)
            words[used++] = (uint64_t)blocks;
        used += fill_parameters(w, launch->parts[k], words + used);
        int64_t more = value_of(w, launch->parts[k]->blocks);
        if (more > INT32_MAX - blocks)
            arena_fail(w->arena, ERROR_UNSUPPORTED, "a kernel needs over 2^31 blocks");
        blocks += more > 0 ? more : 0;
    }
    size_t row = 1 + launch->parts[0]->n_buffers + launch->parts[0]->n_integers;
    while (used < row * launch->capacity)
        words[used++] = UINT64_MAX;
    KernelCall call = {w->fit.variant->kernels[launch->kernel], blocks, launch->threads, words,
                       used};
    walk_require(w, !blocks || device->methods->launch(device, &call, w->stream, &w->cause));
}

void *walk_allocate_scratch(Scratch *scratch, size_t bytes, Error *error) {
    Walk *w = (Walk *)scratch;
    w->most_scratch = bytes > w->most_scratch ? bytes : w->most_scratch;
    return w->host->allocate(w->host, U8, (int64_t)bytes, &w->scratch_memory, error)
               ? w->scratch_memory.data
               : NULL;
}

static Matrix matrix_of(const Tensor *t) {
    return (Matrix){tensor_data(t), t->strides[0], t->strides[1], t->strides[2]};
}

static void run_matmul(Walk *w, const Gcd__Matmul *matmul) {
    Device *device = w->device;
    Tensor a, b, bias, out;
    walk_resolve(w, matmul->a, &a);
    walk_resolve(w, matmul->b, &b);
    walk_resolve(w, matmul->out, &out);
    if (matmul->bias)
        walk_resolve(w, matmul->bias, &bias);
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
    walk_require(w, !tensor_span(&out) || device->methods->multiply(device, &product, &w->scratch,
                                                                    w->stream, &w->cause));
    walk_release(w, &w->scratch_memory);
}

static HostCall prepare_call(Walk *w, View **operands, size_t operand_count, View **results,
                             size_t result_count) {
    if (!w->host->opaque)
        arena_fail(w->arena, ERROR_UNSUPPORTED, "this step needs PyTorch");
    HostCall call = {NEW_ARRAY(w->arena, Tensor, operand_count),
                     NEW_ARRAY(w->arena, Tensor, result_count), .operand_count = operand_count,
                     .result_count = result_count};
    for (size_t i = 0; i < operand_count; i++)
        walk_resolve(w, operands[i], &call.operands[i]);
    for (size_t i = 0; i < result_count; i++)
        walk_resolve(w, results[i], &call.results[i]);
    return call;
}

static void run_library(Walk *w, const Gcd__Library *op) {
    HostCall call = prepare_call(w, op->operands, op->n_operands, op->results, op->n_results);
    walk_require(w, w->host->library(w->host, op, &call, &w->cause));
    for (size_t i = 0; i < op->n_results; i++)
        w->buffers[op->results[i]->buffer] = call.results[i].memory;
}

static void run_opaque(Walk *w, const Gcd__Opaque *op) {
    HostCall call = prepare_call(w, op->operands, op->n_operands, op->results, op->n_results);
    for (size_t i = 0; i < op->n_scalars; i++)
        APPEND(w->arena, call.scalars, call.scalar_count, value_of(w, op->scalars[i]));
    walk_require(w, w->host->opaque(w->host, w->step->call, &call, &w->cause));
    for (size_t i = 0; i < op->n_results; i++)
        w->buffers[op->results[i]->buffer] = call.results[i].memory;
}

void walk_step(Walk *w, const Step *step) {
    w->step = step;
    switch (step->kind_case) {
    case GCD__STEP__KIND_ALLOCATE: walk_allocate(w, step->allocate); break;
    case GCD__STEP__KIND_FREE: walk_free(w, step->free); break;
    case GCD__STEP__KIND_LAUNCH: run_launch(w, step->launch); break;
    case GCD__STEP__KIND_MATMUL: run_matmul(w, step->matmul); break;
    case GCD__STEP__KIND_LIBRARY: run_library(w, step->library); break;
    default: run_opaque(w, step->opaque);
    }
}
