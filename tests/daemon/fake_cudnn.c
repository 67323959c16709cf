/* A cuDNN that convolves nothing, and prints what it is told. It lacks its best algorithm. */
#include <stdio.h>

enum { NOT_SUPPORTED = 3000 };

#define KIND(name)                                                                                 \
    int cudnnCreate##name(const char **handle) {                                                   \
        *handle = #name;                                                                           \
        return 0;                                                                                  \
    }                                                                                              \
    int cudnnDestroy##name(void) {                                                                 \
        return 0;                                                                                  \
    }
KIND()
KIND(TensorDescriptor)
KIND(FilterDescriptor)
KIND(ConvolutionDescriptor)

const char *cudnnGetErrorString(void) {
    return "a status";
}

int cudnnSetStream(void) {
    return 0;
}

static void print(const char *name, const int *numbers, int count) {
    fprintf(stderr, "%s", name);
    for (int i = 0; i < count; i++)
        fprintf(stderr, " %d", numbers[i]);
    fprintf(stderr, "; ");
}

int cudnnSetTensorNdDescriptor(void *tensor, int dtype, int rank, int *sizes, int *strides) {
    print("tensor", &dtype, 1), print("sizes", sizes, rank), print("strides", strides, rank);
    return !tensor;
}

int cudnnSetFilterNdDescriptor(void *filter, int dtype, int format, int rank, int *sizes) {
    print("filter", (int[]){dtype, format}, 2), print("sizes", sizes, rank);
    return !filter;
}

int cudnnSetConvolutionNdDescriptor(void *window, int rank, int *padding, int *stride,
                                    int *dilation) {
    print("padding", padding, rank), print("stride", stride, rank),
        print("dilation", dilation, rank);
    return !window;
}

int cudnnSetConvolutionGroupCount(void *window, int groups) {
    print("groups", &groups, 1);
    return !window;
}

int cudnnSetConvolutionMathType(void *window, int math) {
    print("math", &math, 1);
    return !window;
}

#define WAY(name)                                                                                  \
    int cudnnGetConvolution##name##WorkspaceSize(void *handle, char *a, char *b, void *window,     \
                                                 void *out, int algorithm, size_t *bytes) {        \
        fprintf(stderr, "%s of %s, %s; ", #name, a, b);                                            \
        *bytes = 64;                                                                               \
        return handle && window && out && !algorithm ? 0 : NOT_SUPPORTED;                          \
    }                                                                                              \
    int cudnnConvolution##name(void *handle, const float *one) {                                   \
        return handle && *one == 1 ? 0 : NOT_SUPPORTED;                                            \
    }
WAY(Forward)
WAY(BackwardData)
