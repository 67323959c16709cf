#include "client/lib/torch_host.h"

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

static bool allocate(Host *base, DType dtype, int64_t elements, Memory *memory, Error *error) {
    const TorchHost *host = (TorchHost *)base;
    const Shim *shim = host->shim;
    Handle handle;
    if (shim->empty_strided(1, &elements, &(int64_t){1}, shim->dtypes[dtype], shim->device_type,
                            host->ordinal, &handle))
        return error_set(error, ERROR_MEMORY, "PyTorch cannot allocate %" PRId64 " elements of %s",
                         elements, dtype_info(dtype)->name);
    memory->handle = handle;
    shim->get_data_ptr(handle, &memory->data);
    return true;
}

static void release(Host *host, Memory memory) {
    torch_drop((TorchHost *)host, memory.handle);
}

/* PyTorch copies into nothing that overlaps itself, so a dimension of stride 0 is cut to size 1. */
static bool copy_into_place(TorchHost *host, Tensor source, Tensor *result, Error *error) {
    if (!allocate(&host->base, result->dtype, tensor_span(result), &result->memory, error))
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

bool torch_host(TorchHost *host, const Shim *shim, int ordinal, Error *error) {
    *host = (TorchHost){{NULL, allocate, release, NULL, adopt, torch_library}, shim, ordinal};
    return !shim->get_stream || !shim->get_stream(ordinal, &host->base.stream) ||
           error_set(error, ERROR_DEVICE, "PyTorch has no current stream for GPU %d", ordinal);
}
