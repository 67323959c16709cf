#include "client/lib/torch_host.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/plan.h"

typedef void *Handle;
typedef const int64_t *Ints;

/* The two fused kernels of this shape return nine things, of which only the first is wanted. */
#define ATTENTION_RESULTS                                                                          \
    Handle *, Handle *, Handle *, Handle *, int64_t *, int64_t *, Handle *, Handle *, Handle *

/* Each returns 0, or else prints its reason. Those for the other device stay NULL. */
struct Shim {
    int32_t (*get_data_ptr)(Handle, void **);
    int32_t (*get_dim)(Handle, int64_t *);
    int32_t (*get_sizes)(Handle, int64_t **);
    int32_t (*get_strides)(Handle, int64_t **);
    int32_t (*get_dtype)(Handle, int32_t *);
    int32_t (*delete_tensor_object)(Handle);
    int32_t (*empty_strided)(int64_t, Ints, Ints, int32_t, int32_t, int32_t, Handle *);
    int32_t (*reinterpret)(Handle, int64_t, Ints, Ints, int64_t, Handle *);
    int32_t (*copy)(Handle, Handle, int32_t);
    int32_t (*get_stream)(int32_t, void **);
    int32_t (*convolution)(Handle, Handle, Handle *, Ints, int64_t, Ints, int64_t, Ints, int64_t,
                           int32_t, Ints, int64_t, int64_t, Handle *);
    int32_t (*cudnn_attention)(Handle, Handle, Handle, Handle *, int32_t, double, int32_t, int32_t,
                               double *, ATTENTION_RESULTS);
    int32_t (*flash_attention)(Handle, Handle, Handle, double, int32_t, int32_t, double *,
                               ATTENTION_RESULTS);
    int32_t (*efficient_attention)(Handle, Handle, Handle, Handle *, int32_t, double, int32_t,
                                   double *, Handle *, Handle *, Handle *, Handle *);
    int32_t (*cpu_attention)(Handle, Handle, Handle, double, int32_t, Handle *, double *, Handle *,
                             Handle *);
    int32_t dtypes[DTYPE_COUNT], device_type;
};

typedef struct {
    void *library;
    char missing[128];
} Finder;

static void *find(Finder *finder, const char *prefix, const char *name) {
    char symbol[sizeof finder->missing];
    snprintf(symbol, sizeof symbol, "aoti_torch_%s%s", prefix, name);
    void *found = dlsym(finder->library, symbol);
    if (!found)
        memcpy(finder->missing, symbol, sizeof symbol);
    return found;
}

static int32_t find_constant(Finder *finder, const char *prefix, const char *name) {
    int32_t (*constant)(void) = find(finder, prefix, name);
    return constant ? constant() : -1;
}

static void find_all(Finder *f, Shim *shim, bool cuda) {
    static const char *const dtype_names[DTYPE_COUNT] = {NULL,       "bool",    "uint8",  "int8",
                                                         "int16",    "int32",   "int64",  "float16",
                                                         "bfloat16", "float32", "float64"};
    for (DType dtype = BOOL; dtype < DTYPE_COUNT; dtype++)
        shim->dtypes[dtype] = find_constant(f, "dtype_", dtype_names[dtype]);
    shim->device_type = find_constant(f, "device_type_", cuda ? "cuda" : "cpu");
    shim->get_data_ptr = find(f, "", "get_data_ptr");
    shim->get_dim = find(f, "", "get_dim");
    shim->get_sizes = find(f, "", "get_sizes");
    shim->get_strides = find(f, "", "get_strides");
    shim->get_dtype = find(f, "", "get_dtype");
    shim->delete_tensor_object = find(f, "", "delete_tensor_object");
    shim->empty_strided = find(f, "", "empty_strided");
    shim->reinterpret = find(f, "", "_reinterpret_tensor");
    shim->copy = find(f, "", "copy_");
    shim->convolution = find(f, cuda ? "cuda_" : "cpu_", "convolution");
    if (cuda) {
        shim->get_stream = find(f, "", "get_current_cuda_stream");
        shim->cudnn_attention = find(f, "cuda__scaled_dot_product_", "cudnn_attention");
        shim->flash_attention = find(f, "cuda__scaled_dot_product_", "flash_attention");
        shim->efficient_attention = find(f, "cuda__scaled_dot_product_", "efficient_attention");
    } else {
        shim->cpu_attention = find(f, "cpu__scaled_dot_product_", "flash_attention_for_cpu");
    }
}

Shim *shim_open(const char *library, bool cuda, Error *error) {
    Finder finder = {dlopen(library, RTLD_LAZY | RTLD_NOLOAD)};
    Shim *shim = finder.library ? calloc(1, sizeof *shim) : NULL;
    if (shim)
        find_all(&finder, shim, cuda);
    if (shim && !finder.missing[0])
        return shim;
    error_set(error, ERROR_UNSUPPORTED, "cannot use %s: %s%s", library,
              shim ? "it lacks " : "it is not loaded", finder.missing);
    free(shim);
    return NULL;
}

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
    Handle view = NULL;
    if (host->shim->reinterpret(tensor->memory.handle, tensor->rank, tensor->sizes, tensor->strides,
                                tensor->offset, &view))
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

static bool copy_into_place(TorchHost *host, Handle source, Tensor *result, Error *error) {
    if (!allocate(&host->base, result->dtype, tensor_span(result), &result->memory, error))
        return false;
    Handle view = torch_view(host, result, error);
    bool done = view && (!host->shim->copy(view, source, false) ||
                         error_set(error, ERROR_DEVICE, "PyTorch cannot copy a result"));
    torch_drop(host, view);
    if (!done)
        torch_drop(host, result->memory.handle);
    return done;
}

bool torch_adopt(TorchHost *host, void *handle, Tensor *result, Error *error) {
    Tensor got;
    bool done = torch_describe(host, handle, &got, error);
    if (done && tensor_matches(&got, result) && (uintptr_t)got.memory.data % ALIGNMENT == 0) {
        result->memory = got.memory;
        return true;
    }
    memcpy(got.strides, result->strides, sizeof got.strides);
    if (done && !tensor_matches(&got, result))
        done = error_set(error, ERROR_INVALID,
                         "a result has other sizes or another dtype than when it was traced");
    done = done && copy_into_place(host, handle, result, error);
    torch_drop(host, handle);
    return done;
}

enum { MOST_RESULTS = 7 };

static int32_t convolve(const Shim *shim, const Gcd__Library *op, Handle *in, Handle *out) {
    int64_t rank = ((int64_t)op->n_integers - 2) / 4;
    Ints lists = op->integers + 2;
    return shim->convolution(in[0], in[1], NULL, lists, rank, lists + rank, rank, lists + 2 * rank,
                             rank, (int32_t)op->integers[0], lists + 3 * rank, rank,
                             op->integers[1], out);
}

static int32_t attend(const Shim *shim, const Gcd__Library *op, Handle *in, Handle *out) {
    Handle *bias = op->n_operands > 3 ? &in[3] : NULL;
    double *scale = op->n_reals ? op->reals : NULL;
    int32_t causal = (int32_t)op->integers[0];
    int64_t lengths[2];
    if (op->op == GCD__LIBRARY__OP__ATTENTION_CUDNN && shim->cudnn_attention)
        return shim->cudnn_attention(in[0], in[1], in[2], bias, false, 0, causal, false, scale,
                                     &out[0], &out[1], &out[2], &out[3], &lengths[0], &lengths[1],
                                     &out[4], &out[5], &out[6]);
    if (op->op == GCD__LIBRARY__OP__ATTENTION_FLASH && shim->flash_attention)
        return shim->flash_attention(in[0], in[1], in[2], 0, causal, false, scale, &out[0], &out[1],
                                     &out[2], &out[3], &lengths[0], &lengths[1], &out[4], &out[5],
                                     &out[6]);
    if (op->op == GCD__LIBRARY__OP__ATTENTION_EFFICIENT && shim->efficient_attention)
        return shim->efficient_attention(in[0], in[1], in[2], bias, false, 0, causal, scale,
                                         &out[0], &out[1], &out[2], &out[3]);
    if (op->op == GCD__LIBRARY__OP__ATTENTION_CPU && shim->cpu_attention)
        return shim->cpu_attention(in[0], in[1], in[2], 0, causal, bias, scale, &out[0], &out[1]);
    return -1;
}

static bool library(Host *base, const Gcd__Library *op, HostCall *call, Error *error) {
    TorchHost *host = (TorchHost *)base;
    Handle in[4] = {0}, out[MOST_RESULTS] = {0};
    bool done = true;
    for (size_t i = 0; done && i < call->operand_count; i++)
        done = (in[i] = torch_view(host, &call->operands[i], error));
    if (done &&
        (op->op == GCD__LIBRARY__OP__CONVOLUTION ? convolve : attend)(host->shim, op, in, out))
        done = error_set(error, ERROR_DEVICE, "PyTorch's %s failed, and printed why",
                         plan_library_name(op->op));
    for (size_t i = 0; i < COUNT_OF(in); i++)
        torch_drop(host, in[i]);
    for (size_t i = done; i < COUNT_OF(out); i++)
        torch_drop(host, out[i]);
    return done && torch_adopt(host, out[0], &call->results[0], error);
}

bool torch_host(TorchHost *host, const Shim *shim, int ordinal, Error *error) {
    *host = (TorchHost){{NULL, allocate, release, library}, shim, ordinal};
    return !shim->get_stream || !shim->get_stream(ordinal, &host->base.stream) ||
           error_set(error, ERROR_DEVICE, "PyTorch has no current stream for GPU %d", ordinal);
}
