/* A program written against release 0.1.0. It pins that header's layouts and numbers, and calls
 * each of its functions. It prints the library's version, and exits with 0 if all went as it did
 * then. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gcd.h"

#define PIN(condition) _Static_assert(condition, #condition)
#define EXPECT(condition) expect(condition, #condition)

PIN(GCD_MAX_RANK == 12 && GCD_EMULATOR + 1 == 0);
PIN(GCD_OK == 0 && GCD_INVALID == 1 && GCD_UNSUPPORTED == 2 && GCD_NO_MEMORY == 3);
PIN(GCD_NO_DAEMON == 4 && GCD_COMPILER_FAILED == 5 && GCD_DEVICE_FAILED == 6);
PIN(GCD_SYSTEM_FAILED == 7);
PIN(GCD_SCALAR == 0 && GCD_BOOL == 1 && GCD_U8 == 2 && GCD_I8 == 3 && GCD_I16 == 4);
PIN(GCD_I32 == 5 && GCD_I64 == 6 && GCD_F16 == 7 && GCD_BF16 == 8 && GCD_F32 == 9 && GCD_F64 == 10);
PIN(sizeof(gcd_status) == 4 && sizeof(gcd_dtype) == 4 && sizeof(gcd_value) == 4);
PIN(offsetof(gcd_tensor, data) == 0 && offsetof(gcd_tensor, dtype) == 8);
PIN(offsetof(gcd_tensor, rank) == 12 && offsetof(gcd_tensor, sizes) == 16);
PIN(offsetof(gcd_tensor, strides) == 112 && offsetof(gcd_tensor, owned) == 208);
PIN(sizeof(gcd_tensor) == 216);

enum { COUNT = 4 };

static gcd_device *device;

static void expect(int holds, const char *condition) {
    if (!holds) {
        fprintf(stderr, "not so: %s\nthe last error: %s\n", condition, gcd_last_error());
        exit(1);
    }
}

static gcd_tensor matrix(const float values[COUNT]) {
    void *memory;
    EXPECT(gcd_device_alloc(device, COUNT * sizeof *values, &memory) == GCD_OK);
    EXPECT(gcd_device_write(device, memory, values, COUNT * sizeof *values) == GCD_OK);
    return gcd_tensor_of(memory, GCD_F32, 2, (int64_t[]){2, 2});
}

static void expect_and_free(gcd_tensor tensor, const float values[COUNT]) {
    float found[COUNT];
    EXPECT(tensor.dtype == GCD_F32 && tensor.rank == 2 && tensor.owned);
    EXPECT(tensor.sizes[0] == 2 && tensor.sizes[1] == 2);
    EXPECT(tensor.strides[0] == 2 && tensor.strides[1] == 1);
    EXPECT(gcd_device_read(device, found, tensor.data, sizeof found) == GCD_OK);
    for (int i = 0; i < COUNT; i++)
        EXPECT(found[i] == values[i]);
    gcd_device_free(device, tensor.owned);
}

static gcd_program *compile(gcd_graph *graph) {
    gcd_program *program;
    EXPECT(gcd_compile(device, graph, &program) == GCD_OK);
    gcd_graph_free(graph);
    return program;
}

static void run_text(gcd_tensor x) {
    static const char text[] = "%x = input f32[2, 2]\n%y = aten.neg(%x)\noutput %y\n";
    gcd_graph *graph;
    gcd_tensor y;
    EXPECT(gcd_graph_parse("nonsense", 8, &graph) == GCD_INVALID);
    EXPECT(strstr(gcd_last_error(), "line 1") != NULL);
    EXPECT(gcd_graph_parse(text, strlen(text), &graph) == GCD_OK);
    gcd_program *program = compile(graph);
    EXPECT(gcd_run(program, &x, 0, &y, 1, NULL) == GCD_INVALID);
    EXPECT(gcd_run(program, &x, 1, &y, 1, NULL) == GCD_OK);
    expect_and_free(y, (float[]){-1, -2, -3, -4});
    gcd_program_free(program);
}

/* y = x * w + 0.5 * 2 */
static void train(gcd_tensor x, gcd_tensor w) {
    gcd_graph *graph = gcd_graph_new();
    gcd_value a = gcd_graph_input(graph, GCD_F32, 2, x.sizes);
    gcd_value b = gcd_graph_parameter(graph, GCD_F32, 2, w.sizes);
    gcd_value product = gcd_graph_call(graph, "aten.mul.Tensor(%v, %v)", a, b);
    gcd_graph_output(
        graph, gcd_graph_call(graph, "aten.add.Scalar(%v, %f, %i)", product, 0.5, (int64_t)2));
    gcd_program *program = compile(graph);

    gcd_tensor inputs[] = {x, w}, y, gradients[2];
    gcd_tape *tape;
    EXPECT(gcd_forward(program, inputs, 2, &y, 1, &tape, NULL) == GCD_OK);
    gcd_tape_free(tape, NULL);
    expect_and_free(y, (float[]){6, 13, 22, 33});
    EXPECT(gcd_forward(program, inputs, 2, &y, 1, &tape, NULL) == GCD_OK);
    EXPECT(gcd_backward(tape, &x, 1, gradients, 2, NULL) == GCD_OK);
    EXPECT(gradients[0].dtype == GCD_SCALAR && !gradients[0].data);
    expect_and_free(gradients[1], (float[]){1, 4, 9, 16});
    expect_and_free(y, (float[]){6, 13, 22, 33});
    gcd_program_free(program);
}

int main(void) {
    EXPECT(gcd_device_open(GCD_EMULATOR, &device) == GCD_OK);
    EXPECT(strcmp(gcd_device_target(device), "emu") == 0);
    gcd_tensor x = matrix((float[]){1, 2, 3, 4}), w = matrix((float[]){5, 6, 7, 8});
    run_text(x);
    train(x, w);
    gcd_device_free(device, x.data);
    gcd_device_free(device, w.data);
    gcd_device_close(device);
    puts(gcd_version());
    return 0;
}
