#include "client/python/native/torch_host.h"

#include <inttypes.h>
#include <string.h>

void torch_drop(const TorchHost *host, void *handle) {
    if (handle)
        host->shim->delete_tensor_object(handle);
}

bool torch_describe(const TorchHost *host, void *handle, Tensor *tensor, Error *error) {
    const Shim *shim = host->shim;
    int64_t rank, *sizes, *strides;
    int32_t dtype;
    if (shim->get_dim(handle, &rank) || rank > MAX_RANK || shim->get_sizes(handle, &sizes) ||
        shim->get_strides(handle, &strides) || shim->get_dtype(handle, &dtype) ||
        shim->get_data_ptr(handle, &tensor->memory.data))
        return error_set(error, ERROR_UNSUPPORTED, "a tensor is not plain strided memory");
    tensor->memory.handle = handle;
    tensor->rank = (int)rank;
    tensor->offset = 0;
    for (int d = 0; d < rank; d++) {
        tensor->sizes[d] = sizes[d];
        tensor->strides[d] = strides[d];
    }
    for (tensor->dtype = BOOL; tensor->dtype < DTYPE_COUNT; tensor->dtype++)
        if (shim->dtypes[tensor->dtype] == dtype)
            return true;
    return error_set(error, ERROR_UNSUPPORTED, "a tensor has a dtype that gcd does not know");
}

void *torch_view(const TorchHost *host, const Tensor *tensor, Error *error) {
    const Shim *shim = host->shim;
    Handle base = tensor->memory.handle, view = NULL;
    if (!tensor->dtype ? shim->new_tensor_handle(base, &view)
        : base
            ? shim->reinterpret(base, tensor->rank, tensor->sizes, tensor->strides, tensor->offset,
                                &view)
            : shim->from_blob(tensor_data(tensor), tensor->rank, tensor->sizes, tensor->strides, 0,
                              shim->dtypes[tensor->dtype], shim->device_type, host->ordinal, &view))
        error_set(error, ERROR_DEVICE, "PyTorch cannot make a view");
    return view;
}

bool torch_allocate(Host *base, DType dtype, int64_t elements, Memory *memory, Error *error) {
    const TorchHost *host = (TorchHost *)base;
    const Shim *shim = host->shim;
    Handle handle;
    if (shim->empty_strided(1, &elements, &(int64_t){1}, shim->dtypes[dtype], shim->device_type,
                            host->ordinal, &handle))
        return error_set(
            error, ERROR_MEMORY, "%sPyTorch cannot allocate %" PRId64 " elements of %s",
            shim->get_stream ? GPU_IS_FULL " " : "", elements, dtype_info(dtype)->name);
    memory->handle = handle;
    shim->get_data_ptr(handle, &memory->data);
    return true;
}

bool torch_part(Host *host, const Tensor *tensor, Memory *memory, Error *error) {
    *memory = (Memory){tensor_data(tensor), torch_view((TorchHost *)host, tensor, error)};
    return memory->handle;
}

static void release(Host *host, Memory memory) {
    torch_drop((TorchHost *)host, memory.handle);
}

/* PyTorch copies into nothing that overlaps itself, so a dimension of stride 0 is cut to size 1. */
static bool copy_into_place(TorchHost *host, Tensor source, Tensor *result, Error *error) {
    if (!host->base.allocate(&host->base, result->dtype, tensor_span(result), &result->memory,
                             error))
        return false;
    Tensor target = *result;
    for (int d = 0; d < target.rank; d++)
        if (!target.strides[d] && target.sizes[d])
            source.sizes[d] = target.sizes[d] = 1;
    Handle from = torch_view(host, &source, error),
           to = from ? torch_view(host, &target, error) : NULL;
    bool done = to && (!host->shim->copy(to, from, false) ||
                       error_set(error, ERROR_DEVICE, "PyTorch cannot copy a result"));
    torch_drop(host, from);
    torch_drop(host, to);
    if (!done)
        torch_drop(host, result->memory.handle);
    return done;
}

/* PyTorch's tracing can be wrong about strides, which is when this copies. */
static bool adopt(Host *base, void *handle, Tensor *result, Error *error) {
    TorchHost *host = (TorchHost *)base;
    Tensor got = {{.handle = handle}};
    bool done = !result->dtype || torch_describe(host, handle, &got, error);
    if (done && tensor_matches(&got, result) && tensor_is_aligned(&got)) {
        result->memory = got.memory;
        return true;
    }
    Tensor restrided = got;
    memcpy(restrided.strides, result->strides, sizeof got.strides);
    if (done && !tensor_matches(&restrided, result))
        done = error_set(error, ERROR_INVALID,
                         "a result has other sizes or another dtype than when it was traced");
    done = done && copy_into_place(host, got, result, error);
    torch_drop(host, handle);
    return done;
}

bool torch_adopt_all(TorchHost *host, Handle *handles, HostCall *call, Error *error) {
    size_t taken = 0;
    while (taken < call->result_count &&
           adopt(&host->base, handles[taken], &call->results[taken], error))
        taken++;
    for (size_t i = 0; taken < call->result_count && i < call->result_count; i++)
        torch_drop(host, i < taken   ? call->results[i].memory.handle
                         : i > taken ? handles[i]
                                     : NULL);
    return taken == call->result_count;
}

static bool inspect_token(Host *base, void *handle, Token *token, void **data) {
    const Shim *shim = ((TorchHost *)base)->shim;
    int64_t rank, *sizes, *strides;
    int32_t device_type;
    bool is_defined = false;
    if (!handle || shim->is_defined(handle, &is_defined) || !is_defined ||
        shim->get_dim(handle, &rank) || rank > MAX_RANK || shim->get_sizes(handle, &sizes) ||
        shim->get_strides(handle, &strides) || shim->get_dtype(handle, &token->dtype) ||
        shim->get_device_type(handle, &device_type) || shim->get_data_ptr(handle, data))
        return false;
    Tensor shape = {.rank = token->rank = (int)rank};
    for (int d = 0; d < rank; d++) {
        shape.sizes[d] = token->sizes[d] = sizes[d];
        shape.strides[d] = token->strides[d] = strides[d];
    }
    token->bytes = (size_t)tensor_span(&shape) * shim->element_size(token->dtype);
    token->is_on_device = device_type == shim->device_type;
    return true;
}

static bool make_token(Host *base, const Token *t, Memory *memory, Error *error) {
    const TorchHost *host = (TorchHost *)base;
    const Shim *shim = host->shim;
    int32_t type = t->is_on_device ? shim->device_type : shim->cpu_type;
    int32_t ordinal = t->is_on_device ? host->ordinal : -1;
    if (memory->data ? shim->from_blob(memory->data, t->rank, t->sizes, t->strides, 0, t->dtype,
                                       type, ordinal, &memory->handle)
                     : shim->empty_strided(t->rank, t->sizes, t->strides, t->dtype, type, ordinal,
                                           &memory->handle))
        return error_set(error, ERROR_MEMORY, "%sPyTorch cannot allocate a result of attention",
                         shim->get_stream ? GPU_IS_FULL " " : "");
    if (t->bytes)
        shim->get_data_ptr(memory->handle, &memory->data);
    return true;
}

bool torch_host(TorchHost *host, const Shim *shim, int ordinal, Error *error) {
    *host = (TorchHost){{NULL, torch_allocate, release, NULL, adopt, torch_library}, shim, ordinal};
    host->base.inspect_token = inspect_token;
    host->base.make_token = make_token;
    return !shim->get_stream || !shim->get_stream(ordinal, &host->base.stream) ||
           error_set(error, ERROR_DEVICE, "PyTorch has no current stream for GPU %d", ordinal);
}

bool torch_enter(TorchHost *host, Error *error) {
    return !host->shim->create_guard || !host->shim->create_guard(host->ordinal, &host->guard) ||
           error_set(error, ERROR_DEVICE, "PyTorch cannot switch to GPU %d", host->ordinal);
}

void torch_leave(TorchHost *host) {
    if (host->guard)
        host->shim->delete_guard(host->guard);
    host->guard = NULL;
}
