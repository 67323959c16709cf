/* libgcd: build a graph, have the daemon compile it, and run it. docs/c-api.md has an example.
 *
 * A function that returns gcd_status leaves its reason in gcd_last_error(). Devices and programs
 * may be used from several threads at once; a graph may not. */
#ifndef GCD_H
#define GCD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GCD_API __attribute__((visibility("default")))
#define GCD_MAX_RANK 12

typedef enum gcd_status {
    GCD_OK = 0,
    GCD_INVALID = 1,     /* an argument or the graph is wrong */
    GCD_UNSUPPORTED = 2, /* it is right, and gcd cannot do it */
    GCD_NO_MEMORY = 3,
    GCD_NO_DAEMON = 4, /* none could be reached, started or understood */
    GCD_COMPILER_FAILED = 5,
    GCD_DEVICE_FAILED = 6,
    GCD_SYSTEM_FAILED = 7
} gcd_status;

typedef enum gcd_dtype {
    GCD_SCALAR = 0, /* not a tensor: an integer, in sizes[0] */
    GCD_BOOL = 1,
    GCD_U8 = 2,
    GCD_I8 = 3,
    GCD_I16 = 4,
    GCD_I32 = 5,
    GCD_I64 = 6,
    GCD_F16 = 7,
    GCD_BF16 = 8,
    GCD_F32 = 9,
    GCD_F64 = 10,
    GCD_E4M3 = 11, /* PyTorch's float8_e4m3fn */
    GCD_E5M2 = 12
} gcd_dtype;

GCD_API const char *gcd_version(void);
/* Why this thread's last failing call failed. Valid until its next one. */
GCD_API const char *gcd_last_error(void);

/* Graphs. A mistake in building one is reported by gcd_compile(). */

typedef struct gcd_graph gcd_graph;
typedef int gcd_value;

/* NULL if memory is short; the functions below accept that, and gcd_compile() reports it. */
GCD_API gcd_graph *gcd_graph_new(void);
/* Reads a whole graph in text form (docs/formats.md). It cannot be added to. */
GCD_API gcd_status gcd_graph_parse(const char *text, size_t length, gcd_graph **graph);
GCD_API void gcd_graph_free(gcd_graph *graph);

/* A contiguous tensor. */
GCD_API gcd_value gcd_graph_input(gcd_graph *graph, gcd_dtype dtype, int rank,
                                  const int64_t *sizes);
/* Likewise, and gcd_backward() gives its gradient. */
GCD_API gcd_value gcd_graph_parameter(gcd_graph *graph, gcd_dtype dtype, int rank,
                                      const int64_t *sizes);
/* The first result of a call in text form, in which %v takes a gcd_value, %i an int64_t and %f a
 * double: gcd_graph_call(graph, "aten.softmax.int(%v, -1)", x). */
GCD_API gcd_value gcd_graph_call(gcd_graph *graph, const char *format, ...);
GCD_API void gcd_graph_output(gcd_graph *graph, gcd_value value);

/* Devices */

typedef struct gcd_device gcd_device;

#define GCD_EMULATOR (-1)

/* A GPU by its CUDA ordinal, in its primary context, or GCD_EMULATOR. */
GCD_API gcd_status gcd_device_open(int ordinal, gcd_device **device);
/* Free its programs first. */
GCD_API void gcd_device_close(gcd_device *device);
/* Such as "sm_90" or "emu". */
GCD_API const char *gcd_device_target(const gcd_device *device);

/* Conveniences: any memory of the device will do for a tensor. Reading and writing wait for all
 * the device's work. */
GCD_API gcd_status gcd_device_alloc(gcd_device *device, size_t bytes, void **memory);
GCD_API void gcd_device_free(gcd_device *device, void *memory);
GCD_API gcd_status gcd_device_write(gcd_device *device, void *to, const void *from, size_t bytes);
GCD_API gcd_status gcd_device_read(gcd_device *device, void *to, const void *from, size_t bytes);

/* Programs */

typedef struct gcd_program gcd_program;

typedef struct gcd_tensor {
    void *data; /* its first element */
    gcd_dtype dtype;
    int rank;
    int64_t sizes[GCD_MAX_RANK];
    int64_t strides[GCD_MAX_RANK]; /* in elements */
    /* Of an output: what to pass to gcd_device_free(). NULL if it lies in an input or in an earlier
     * output. */
    void *owned;
} gcd_tensor;

/* Describes contiguous memory. */
GCD_API gcd_tensor gcd_tensor_of(void *data, gcd_dtype dtype, int rank, const int64_t *sizes);

/* Starts a daemon if none answers. The graph may be freed afterwards. */
GCD_API gcd_status gcd_compile(gcd_device *device, const gcd_graph *graph, gcd_program **program);
GCD_API void gcd_program_free(gcd_program *program);
/* Queues the work on a CUstream (NULL is the default one), and allocates and describes the outputs.
 * It asks the daemon again only the first time that the inputs need another variant of the kernels.
 */
GCD_API gcd_status gcd_run(gcd_program *program, const gcd_tensor *inputs, size_t input_count,
                           gcd_tensor *outputs, size_t output_count, void *stream);

/* Gradients */

typedef struct gcd_tape gcd_tape;

/* As gcd_run(), and the tape holds what backward needs. It may refer to the inputs and outputs:
 * keep them unchanged, and the program too, until it is used or freed. */
GCD_API gcd_status gcd_forward(gcd_program *program, const gcd_tensor *inputs, size_t input_count,
                               gcd_tensor *outputs, size_t output_count, gcd_tape **tape,
                               void *stream);
/* Takes a gradient for each output, contiguous, and gives one for each input. In both, a zeroed
 * gcd_tensor means none. It frees the tape as it goes, also if it fails. */
GCD_API gcd_status gcd_backward(gcd_tape *tape, const gcd_tensor *output_gradients,
                                size_t output_count, gcd_tensor *input_gradients,
                                size_t input_count, void *stream);
/* For a tape that backward will not use. */
GCD_API void gcd_tape_free(gcd_tape *tape, void *stream);

/* Models: directories that torch_gcd.export() has written (docs/export.md). A directory is code,
 * and must be trusted as a program is. */

typedef struct gcd_model gcd_model;

/* Loads its kernels and weights. It asks a daemon only if the device can use none of the kernels.
 */
GCD_API gcd_status gcd_model_open(gcd_device *device, const char *directory, gcd_model **model);
/* Do so before closing the device. */
GCD_API void gcd_model_close(gcd_model *model);
/* A name, or NULL past the last. Valid until the model is closed. */
GCD_API const char *gcd_model_input(const gcd_model *model, size_t position);
GCD_API const char *gcd_model_output(const gcd_model *model, size_t position);
/* As gcd_run(). Inputs and outputs are contiguous. If the model has state, such as a KV cache, a
 * run changes it, and runs may not overlap. */
GCD_API gcd_status gcd_model_run(gcd_model *model, const gcd_tensor *inputs, size_t input_count,
                                 gcd_tensor *outputs, size_t output_count, void *stream);
/* Puts the state back as it was exported. It waits for all the device's work. */
GCD_API gcd_status gcd_model_reset(gcd_model *model);

#ifdef __cplusplus
}
#endif

#endif
