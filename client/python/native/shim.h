/* The functions of PyTorch's stable C shim that gcd uses. Nothing is built against PyTorch, so one
 * binary serves every release. */
#pragma once

#include "common/dtype.h"
#include "common/error.h"

typedef void *Handle;
typedef const int64_t *Ints;

#define THREE_RESULTS Handle *, Handle *, Handle *
/* The two fused kernels of this shape return nine things. */
#define ATTENTION_RESULTS                                                                          \
    Handle *, Handle *, Handle *, Handle *, int64_t *, int64_t *, Handle *, Handle *, Handle *

/* Each returns 0, or else prints its reason. Those for the other device stay NULL. */
typedef struct {
    int32_t (*get_data_ptr)(Handle, void **);
    int32_t (*get_dim)(Handle, int64_t *);
    int32_t (*get_sizes)(Handle, int64_t **);
    int32_t (*get_strides)(Handle, int64_t **);
    int32_t (*get_dtype)(Handle, int32_t *);
    int32_t (*get_device_type)(Handle, int32_t *);
    int32_t (*is_defined)(Handle, bool *);
    size_t (*element_size)(int32_t dtype); /* gives the size itself */
    int32_t (*delete_tensor_object)(Handle);
    int32_t (*empty_strided)(int64_t, Ints, Ints, int32_t, int32_t, int32_t, Handle *);
    int32_t (*reinterpret)(Handle, int64_t, Ints, Ints, int64_t, Handle *);
    int32_t (*from_blob)(void *, int64_t, Ints, Ints, int64_t, int32_t, int32_t, int32_t, Handle *);
    int32_t (*new_tensor_handle)(Handle, Handle *);
    int32_t (*new_uninitialized_tensor)(Handle *);
    int32_t (*copy)(Handle, Handle, int32_t);
    int32_t (*get_stream)(int32_t, void **);
    int32_t (*create_guard)(int32_t, void **);
    int32_t (*delete_guard)(void *);
    int32_t (*convolution)(Handle, Handle, Handle *, Ints, int64_t, Ints, int64_t, Ints, int64_t,
                           int32_t, Ints, int64_t, int64_t, Handle *);
    int32_t (*scaled_mm)(Handle, Handle, Handle, Handle, Handle *, Handle *, int32_t *, int32_t,
                         Handle *);
    int32_t (*cudnn_attention)(Handle, Handle, Handle, Handle *, int32_t, double, int32_t, int32_t,
                               double *, ATTENTION_RESULTS);
    int32_t (*flash_attention)(Handle, Handle, Handle, double, int32_t, int32_t, double *,
                               ATTENTION_RESULTS);
    int32_t (*efficient_attention)(Handle, Handle, Handle, Handle *, int32_t, double, int32_t,
                                   double *, Handle *, Handle *, Handle *, Handle *);
    int32_t (*cpu_attention)(Handle, Handle, Handle, double, int32_t, Handle *, double *, Handle *,
                             Handle *);
    int32_t (*convolution_backward)(Handle, Handle, Handle, Ints *, int64_t, Ints, int64_t, Ints,
                                    int64_t, Ints, int64_t, int32_t, Ints, int64_t, int64_t,
                                    const int32_t *, int64_t, THREE_RESULTS);
    int32_t (*cudnn_backward)(Handle, Handle, Handle, Handle, Handle, Handle, Handle, Handle,
                              Handle, Handle, Handle, int64_t, int64_t, double, int32_t, double *,
                              THREE_RESULTS);
    int32_t (*flash_backward)(Handle, Handle, Handle, Handle, Handle, Handle, Handle, Handle,
                              int64_t, int64_t, double, int32_t, Handle, Handle, double *,
                              THREE_RESULTS);
    int32_t (*efficient_backward)(Handle, Handle, Handle, Handle, Handle, Handle, Handle, Handle,
                                  Handle, double, const int32_t *, int64_t, int32_t, double *,
                                  THREE_RESULTS, Handle *);
    int32_t (*cpu_backward)(Handle, Handle, Handle, Handle, Handle, Handle, double, int32_t,
                            Handle *, double *, THREE_RESULTS);
    int32_t dtypes[DTYPE_COUNT], device_type, cpu_type;
} Shim;

/* `library` is the path of libtorch_cuda.so, or for the emulator libtorch_cpu.so. Free it with
 * free(). */
Shim *shim_open(const char *library, bool cuda, Error *error);
/* PyTorch's name for it. */
const char *shim_dtype_name(DType dtype);
