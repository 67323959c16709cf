#include "client/python/native/shim.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

const char *shim_dtype_name(DType dtype) {
    static const char *const names[DTYPE_COUNT] = {
        NULL,      "bool",     "uint8",   "int8",    "int16",         "int32",      "int64",
        "float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"};
    return names[dtype];
}

static void find_all(Finder *f, Shim *shim, bool cuda) {
    for (DType dtype = BOOL; dtype < DTYPE_COUNT; dtype++)
        shim->dtypes[dtype] = find_constant(f, "dtype_", shim_dtype_name(dtype));
    shim->device_type = find_constant(f, "device_type_", cuda ? "cuda" : "cpu");
    shim->cpu_type = find_constant(f, "device_type_", "cpu");
    shim->get_data_ptr = find(f, "", "get_data_ptr");
    shim->get_dim = find(f, "", "get_dim");
    shim->get_sizes = find(f, "", "get_sizes");
    shim->get_strides = find(f, "", "get_strides");
    shim->get_dtype = find(f, "", "get_dtype");
    shim->get_device_type = find(f, "", "get_device_type");
    shim->is_defined = find(f, "", "is_defined");
    shim->element_size = find(f, "", "dtype_element_size");
    shim->delete_tensor_object = find(f, "", "delete_tensor_object");
    shim->empty_strided = find(f, "", "empty_strided");
    shim->reinterpret = find(f, "", "_reinterpret_tensor");
    shim->from_blob = find(f, "", "create_tensor_from_blob");
    shim->new_tensor_handle = find(f, "", "new_tensor_handle");
    shim->new_uninitialized_tensor = find(f, "", "new_uninitialized_tensor");
    shim->copy = find(f, "", "copy_");
    shim->convolution = find(f, cuda ? "cuda_" : "cpu_", "convolution");
    shim->convolution_backward = find(f, cuda ? "cuda_" : "cpu_", "convolution_backward");
    shim->scaled_mm = find(f, cuda ? "cuda_" : "cpu_", "_scaled_mm");
    const char *attention = cuda ? "cuda__scaled_dot_product_" : "cpu__scaled_dot_product_";
    if (cuda) {
        shim->get_stream = find(f, "", "get_current_cuda_stream");
        shim->create_guard = find(f, "", "create_cuda_guard");
        shim->delete_guard = find(f, "", "delete_cuda_guard");
        shim->cudnn_attention = find(f, attention, "cudnn_attention");
        shim->flash_attention = find(f, attention, "flash_attention");
        shim->efficient_attention = find(f, attention, "efficient_attention");
        shim->cudnn_backward = find(f, attention, "cudnn_attention_backward");
        shim->flash_backward = find(f, attention, "flash_attention_backward");
        shim->efficient_backward = find(f, attention, "efficient_attention_backward");
    } else {
        shim->cpu_attention = find(f, attention, "flash_attention_for_cpu");
        shim->cpu_backward = find(f, attention, "flash_attention_for_cpu_backward");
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
