/* The CUDA half of PyTorch's shim, over CPU tensors and daemon/fake_driver.c. The rest comes from
 * libtorch_cpu. As in c10, the current device is one that the driver need not know of yet, and a
 * guard that ends goes back to it. */
#include <stdint.h>

void fake_set_device(int gpu);
int aoti_torch_device_type_cpu(void);
int aoti_torch_cpu_convolution(void *, void *, void *, void *, int64_t, void *, int64_t, void *,
                               int64_t, int32_t, void *, int64_t, int64_t, void *);

static _Thread_local int device;
static int devices[] = {0, 1};

int aoti_torch_device_type_cuda(void) {
    return aoti_torch_device_type_cpu();
}

int aoti_torch_get_current_cuda_stream(int gpu, void **stream) {
    *stream = 0;
    return gpu != 1;
}

int aoti_torch_create_cuda_guard(int gpu, int **guard) {
    *guard = &devices[device];
    fake_set_device(device = gpu);
    return 0;
}

int aoti_torch_delete_cuda_guard(const int *guard) {
    fake_set_device(device = *guard);
    return 0;
}

int aoti_torch_cuda_convolution(void *x, void *weight, void *bias, void *stride, int64_t a,
                                void *padding, int64_t b, void *dilation, int64_t c,
                                int32_t transposed, void *extra, int64_t d, int64_t groups,
                                void *result) {
    int *guard;
    aoti_torch_create_cuda_guard(1, &guard);
    aoti_torch_delete_cuda_guard(guard);
    return aoti_torch_cpu_convolution(x, weight, bias, stride, a, padding, b, dilation, c,
                                      transposed, extra, d, groups, result);
}

#define FAILS(name)                                                                                \
    int aoti_torch_cuda_##name(void) {                                                             \
        return 1;                                                                                  \
    }
FAILS(convolution_backward)
FAILS(_scaled_mm)
FAILS(_scaled_dot_product_cudnn_attention)
FAILS(_scaled_dot_product_flash_attention)
FAILS(_scaled_dot_product_efficient_attention)
FAILS(_scaled_dot_product_cudnn_attention_backward)
FAILS(_scaled_dot_product_flash_attention_backward)
FAILS(_scaled_dot_product_efficient_attention_backward)
