/* cuDNN's header comes only with its 500 MB of kernels, so the little that gcd uses is declared
 * here. A transposed convolution is the gradient of a plain one's input. */
#include "client/lib/device/cuda/cudnn.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "client/lib/device/cuda/libraries.h"

enum { OUT_OF_MEMORY = 4004, CROSS_CORRELATION = 1, TENSOR_CORES = 1, PLAIN_ARITHMETIC = 3 };

/* Forward's is an implicit product, and backward's is the deterministic one. Forward's algorithm 0
 * takes any shape. Others, such as Winograd's, round far more than eager. */
enum { BEST_ALGORITHM = 1, GENERAL_ALGORITHM = 0 };

typedef void *Handle;
typedef int Create(Handle *), Destroy(Handle), SetInteger(Handle, int);
typedef int Measure(Handle, Handle a, Handle b, Handle convolution, Handle out, int algorithm,
                    size_t *bytes);
typedef int Convolve(Handle, const void *one, Handle a, const void *a_data, Handle b,
                     const void *b_data, Handle convolution, int algorithm, void *workspace,
                     size_t bytes, const void *zero, Handle out, void *out_data);
typedef const char *Describe(int status);
typedef int SetStream(Handle, void *stream);
typedef int SetTensor(Handle, int dtype, int rank, const int *sizes, const int *strides);
typedef int SetFilter(Handle, int dtype, int channels_last, int rank, const int *sizes);
typedef int SetWindow(Handle, int rank, const int *padding, const int *stride, const int *dilation,
                      int mode, int sums);

// clang-format off
#define FUNCTIONS(X) \
    X(Create, cudnnCreate) X(Destroy, cudnnDestroy) X(SetStream, cudnnSetStream) \
    X(Describe, cudnnGetErrorString) \
    X(Create, cudnnCreateTensorDescriptor) X(Destroy, cudnnDestroyTensorDescriptor) \
    X(Create, cudnnCreateFilterDescriptor) X(Destroy, cudnnDestroyFilterDescriptor) \
    X(Create, cudnnCreateConvolutionDescriptor) X(Destroy, cudnnDestroyConvolutionDescriptor) \
    X(SetTensor, cudnnSetTensorNdDescriptor) X(SetFilter, cudnnSetFilterNdDescriptor) \
    X(SetWindow, cudnnSetConvolutionNdDescriptor) \
    X(SetInteger, cudnnSetConvolutionGroupCount) X(SetInteger, cudnnSetConvolutionMathType) \
    X(Measure, cudnnGetConvolutionForwardWorkspaceSize) X(Convolve, cudnnConvolutionForward) \
    X(Measure, cudnnGetConvolutionBackwardDataWorkspaceSize) \
    X(Convolve, cudnnConvolutionBackwardData)
// clang-format on

typedef struct Cudnn {
    Handle handle, input, weight, window, out;
#define X(type, name) type *name; // NOLINT(bugprone-macro-parentheses)
    FUNCTIONS(X)
#undef X
} Cudnn;

static bool succeeds(const Cudnn *l, int status, const char *what, Error *error) {
    bool is_full = status == OUT_OF_MEMORY;
    return !status ||
           error_set(error, is_full ? ERROR_MEMORY : ERROR_DEVICE, "%scuDNN cannot %s: %s",
                     is_full ? GPU_IS_FULL " " : "", what, l->cudnnGetErrorString(status));
}

static void release(Cudnn *l) {
    Destroy *const ways[] = {l->cudnnDestroyTensorDescriptor, l->cudnnDestroyTensorDescriptor,
                             l->cudnnDestroyFilterDescriptor, l->cudnnDestroyConvolutionDescriptor,
                             l->cudnnDestroy};
    const Handle handles[] = {l->input, l->out, l->weight, l->window, l->handle};
    for (size_t i = 0; i < COUNT_OF(handles); i++)
        if (handles[i])
            ways[i](handles[i]);
    free(l);
}

static bool find_functions(Cudnn *l) {
    void *library = libraries_open("cudnn", (const char *[]){"libcudnn.so.9", NULL});
    bool complete = library;
#define X(type, name) complete = complete && (l->name = dlsym(library, #name));
    FUNCTIONS(X)
#undef X
    return complete;
}

static Cudnn *open_library(Error *error) {
    Cudnn *l = calloc(1, sizeof *l);
    if (!l || !find_functions(l)) {
        error_set(error, ERROR_DEVICE, "convolutions need cuDNN 9: %s",
                  l ? dlerror() : "out of memory");
        free(l);
        return NULL;
    }
    int status = l->cudnnCreate(&l->handle);
    status = status ? status : l->cudnnCreateTensorDescriptor(&l->input);
    status = status ? status : l->cudnnCreateTensorDescriptor(&l->out);
    status = status ? status : l->cudnnCreateFilterDescriptor(&l->weight);
    status = status ? status : l->cudnnCreateConvolutionDescriptor(&l->window);
    if (succeeds(l, status, "start", error))
        return l;
    release(l);
    return NULL;
}

/* Returns a status. */
static int describe(const Cudnn *l, const Convolution *c) {
    static const int numbers[] = {[F32] = 0, [F64] = 1, [F16] = 2, [BF16] = 9};
    int dtype = numbers[c->dtype], sums = numbers[dtype_widened(c->dtype)];
    int status =
        l->cudnnSetTensorNdDescriptor(l->input, dtype, c->rank, c->input.sizes, c->input.strides);
    status = status ? status
                    : l->cudnnSetTensorNdDescriptor(l->out, dtype, c->rank, c->out.sizes,
                                                    c->out.strides);
    status = status ? status
                    : l->cudnnSetFilterNdDescriptor(l->weight, dtype, c->channels_last, c->rank,
                                                    c->weight.sizes);
    status = status
                 ? status
                 : l->cudnnSetConvolutionNdDescriptor(l->window, c->rank - 2, c->padding, c->stride,
                                                      c->dilation, CROSS_CORRELATION, sums);
    status = status ? status : l->cudnnSetConvolutionGroupCount(l->window, c->groups);
    return status ? status
                  : l->cudnnSetConvolutionMathType(
                        l->window, c->dtype == F32 && !c->tf32 ? PLAIN_ARITHMETIC : TENSOR_CORES);
}

static bool convolve(const Cudnn *l, const Convolution *c, Scratch *scratch, void *stream,
                     Error *error) {
    if (!succeeds(l, l->cudnnSetStream(l->handle, stream), "take a stream", error) ||
        !succeeds(l, describe(l, c), "take this convolution", error))
        return false;
    Measure *measure = c->transposed ? l->cudnnGetConvolutionBackwardDataWorkspaceSize
                                     : l->cudnnGetConvolutionForwardWorkspaceSize;
    Convolve *run = c->transposed ? l->cudnnConvolutionBackwardData : l->cudnnConvolutionForward;
    Handle a = c->transposed ? l->weight : l->input, b = c->transposed ? l->input : l->weight;
    const void *a_data = (c->transposed ? c->weight : c->input).data,
               *b_data = (c->transposed ? c->input : c->weight).data;

    size_t bytes = 0;
    int algorithm = BEST_ALGORITHM,
        status = measure(l->handle, a, b, l->window, l->out, algorithm, &bytes);
    if (status)
        status = measure(l->handle, a, b, l->window, l->out, algorithm = GENERAL_ALGORITHM, &bytes);
    if (!succeeds(l, status, "find an algorithm", error))
        return false;
    void *workspace = bytes ? scratch->take(scratch, bytes, error) : NULL;
    const void *one = c->dtype == F64 ? (const void *)&(double){1} : &(float){1};
    return (workspace || !bytes) &&
           succeeds(l,
                    run(l->handle, one, a, a_data, b, b_data, l->window, algorithm, workspace,
                        bytes, &(double){0} /* is 0 in each type */, l->out, c->out.data),
                    "convolve", error);
}

bool dnn_convolve(Dnn *dnn, const Convolution *c, Scratch *scratch, void *stream, Error *error) {
    pthread_mutex_lock(&dnn->lock);
    if (!dnn->library)
        dnn->library = open_library(error);
    bool done = dnn->library && convolve(dnn->library, c, scratch, stream, error);
    pthread_mutex_unlock(&dnn->lock);
    return done;
}

void dnn_close(Dnn *dnn) {
    if (dnn->library)
        release(dnn->library);
}
