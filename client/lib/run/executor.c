#include "client/lib/run/executor.h"

void executor_require(Executor *e, bool done) {
    if (!done)
        arena_raise(e->arena, &e->cause);
}

static int64_t value_of(const Executor *e, Size size) {
    return size_value(size, e->fit.values);
}

void executor_resolve(const Executor *e, const View *view, Tensor *tensor) {
    tensor->memory = e->buffers[view->buffer];
    tensor_of_type(tensor, view->type, e->fit.values);
}

size_t executor_buffer_bytes(const Executor *e, uint32_t number) {
    const Gcd__Buffer *buffer = e->fit.plan->buffers[number];
    if (number < e->call->input_count)
        return tensor_bytes(&e->call->inputs[number]);
    return (size_t)value_of(e, buffer->elements) * (size_t)dtype_info((DType)buffer->dtype)->bytes;
}

void executor_release(Executor *e, Memory *memory) {
    if (memory->handle)
        e->host->release(e->host, *memory);
    *memory = (Memory){0};
}

void executor_allocate(Executor *e, uint32_t number) {
    const Gcd__Buffer *buffer = e->fit.plan->buffers[number];
    executor_require(e,
                     e->host->allocate(e->host, (DType)buffer->dtype, value_of(e, buffer->elements),
                                       &e->buffers[number], &e->cause));
}

void executor_free(Executor *e, uint32_t number) {
    executor_release(e, &e->buffers[number]);
    if (number < e->call->input_count)
        e->call->inputs[number].memory.handle = NULL;
}

/* Returns how many there are. */
static size_t fill_parameters(const Executor *e, const Gcd__Part *part, uint64_t *words) {
    for (size_t i = 0; i < part->n_buffers; i++)
        words[i] = (uintptr_t)e->buffers[part->buffers[i]].data;
    for (size_t i = 0; i < part->n_integers; i++)
        words[part->n_buffers + i] = (uint64_t)value_of(e, part->integers[i]);
    return part->n_buffers + part->n_integers;
}

static TensorMap resolve_map(const Executor *e, const Gcd__TensorMap *given) {
    Tensor tensor;
    executor_resolve(e, given->tensor, &tensor);
    TensorMap map = {tensor_data(&tensor), .box_rows = given->box_rows};
    for (size_t d = 0; d < COUNT_OF(map.sizes); d++) {
        map.sizes[d] = tensor.sizes[d];
        map.strides[d] = tensor.strides[d];
    }
    return map;
}

static void run_launch(Executor *e, const Gcd__Launch *launch) {
    Device *device = e->device;
    uint64_t words[MAX_TABLE_WORDS];
    size_t used = 0;
    int64_t blocks = 0;
    for (size_t k = 0; k < launch->n_parts; k++) {
        if (launch->capacity)
            words[used++] = (uint64_t)blocks;
        used += fill_parameters(e, launch->parts[k], words + used);
        int64_t more = value_of(e, launch->parts[k]->blocks);
        if (more > INT32_MAX - blocks)
            arena_fail(e->arena, ERROR_UNSUPPORTED, "a kernel needs over 2^31 blocks");
        blocks += more > 0 ? more : 0;
    }
    size_t row = 1 + launch->parts[0]->n_buffers + launch->parts[0]->n_integers;
    while (used < row * launch->capacity)
        words[used++] = UINT64_MAX;
    KernelCall call = {e->fit.variant->kernels[launch->kernel],
                       blocks,
                       launch->threads,
                       words,
                       used,
                       launch->overlaps && e->follows_launch,
                       launch->shared_bytes};
    for (size_t i = 0; i < launch->n_tensor_maps; i++)
        call.maps[call.map_count++] = resolve_map(e, launch->tensor_maps[i]);
    e->follows_launch |= blocks > 0;
    executor_require(e, !blocks || device->methods->launch(device, &call, e->stream, &e->cause));
}

void *executor_allocate_scratch(Scratch *scratch, size_t bytes, Error *error) {
    Executor *e = (Executor *)scratch;
    e->most_scratch = bytes > e->most_scratch ? bytes : e->most_scratch;
    return e->host->allocate(e->host, U8, (int64_t)bytes, &e->scratch_memory, error)
               ? e->scratch_memory.data
               : NULL;
}

static Matrix matrix_of(const Tensor *t) {
    return (Matrix){tensor_data(t), t->strides[0], t->strides[1], t->strides[2]};
}

static void run_matmul(Executor *e, const Gcd__Matmul *matmul) {
    Device *device = e->device;
    Tensor a, b, bias, out;
    executor_resolve(e, matmul->a, &a);
    executor_resolve(e, matmul->b, &b);
    executor_resolve(e, matmul->out, &out);
    if (matmul->bias)
        executor_resolve(e, matmul->bias, &bias);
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
                       matmul->reduced_precision_sums,
                       matmul->f16_accumulation,
                       matmul->no_split_k,
                       matmul->algorithm};
    executor_require(e,
                     !tensor_span(&out) || device->methods->multiply(device, &product, &e->scratch,
                                                                     e->stream, &e->cause));
    executor_release(e, &e->scratch_memory);
}

static Image image_of(const Executor *e, const View *view) {
    Tensor tensor;
    executor_resolve(e, view, &tensor);
    if (tensor_span(&tensor) > INT32_MAX)
        arena_fail(e->arena, ERROR_UNSUPPORTED, "cuDNN takes no tensor of 2^31 elements or more");
    Image image = {tensor_data(&tensor)};
    for (int d = 0; d < tensor.rank; d++) {
        image.sizes[d] = (int)tensor.sizes[d];
        image.strides[d] = (int)tensor.strides[d];
    }
    return image;
}

static void run_convolution(Executor *e, const Gcd__Convolution *step) {
    Convolution c = {
        (DType)step->out->type->dtype,  2 + (int)step->n_stride,   (int)step->groups,
        image_of(e, step->input),       image_of(e, step->weight), image_of(e, step->out),
        .transposed = step->transposed, step->channels_last,       step->tf32};
    for (size_t d = 0; d < step->n_stride; d++) {
        c.stride[d] = (int)step->stride[d];
        c.padding[d] = (int)step->padding[d];
        c.dilation[d] = (int)step->dilation[d];
    }
    executor_require(
        e, e->device->methods->convolve(e->device, &c, &e->scratch, e->stream, &e->cause));
    executor_release(e, &e->scratch_memory);
}

static HostCall prepare_call(Executor *e, View **operands, size_t operand_count, View **results,
                             size_t result_count) {
    if (!e->host->opaque)
        arena_fail(e->arena, ERROR_UNSUPPORTED, "this step needs PyTorch");
    HostCall call = {NEW_ARRAY(e->arena, Tensor, operand_count),
                     NEW_ARRAY(e->arena, Tensor, result_count), .operand_count = operand_count,
                     .result_count = result_count};
    for (size_t i = 0; i < operand_count; i++)
        executor_resolve(e, operands[i], &call.operands[i]);
    for (size_t i = 0; i < result_count; i++)
        executor_resolve(e, results[i], &call.results[i]);
    return call;
}

static void run_library(Executor *e, const Gcd__Library *op) {
    HostCall call = prepare_call(e, op->operands, op->n_operands, op->results, op->n_results);
    executor_require(e, e->host->library(e->host, op, &call, &e->cause));
    for (size_t i = 0; i < op->n_results; i++)
        e->buffers[op->results[i]->buffer] = call.results[i].memory;
}

static void run_opaque(Executor *e, const Gcd__Opaque *op) {
    HostCall call = prepare_call(e, op->operands, op->n_operands, op->results, op->n_results);
    for (size_t i = 0; i < op->n_scalars; i++)
        APPEND(e->arena, call.scalars, call.scalar_count, value_of(e, op->scalars[i]));
    if (e->host->is_recording) {
        executor_require(
            e, e->host->record_opaque(e->host, e->device, e->step->call, &call, &e->cause));
        return;
    }
    e->device->methods->leave(e->device);
    bool done = e->host->opaque(e->host, e->step->call, &call, &e->cause);
    for (size_t i = 0; done && i < op->n_results; i++)
        e->buffers[op->results[i]->buffer] = call.results[i].memory;
    e->has_left = !e->device->methods->enter(e->device, &e->cause);
    executor_require(e, done && !e->has_left);
}

void executor_step(Executor *e, const Step *step) {
    e->step = step;
    StepKind kind = step_kind(step);
    e->follows_launch &= kind == STEP_LAUNCH || kind == STEP_ALLOCATE || kind == STEP_FREE;
    switch (kind) {
    case STEP_ALLOCATE: executor_allocate(e, step->allocate); break;
    case STEP_FREE: executor_free(e, step->free); break;
    case STEP_LAUNCH: run_launch(e, step->launch); break;
    case STEP_MATMUL: run_matmul(e, step->matmul); break;
    case STEP_CONVOLUTION: run_convolution(e, step->convolution); break;
    case STEP_LIBRARY: run_library(e, step->library); break;
    case STEP_OPAQUE: run_opaque(e, step->opaque); break;
    }
}
