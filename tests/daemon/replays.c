/* Trains through gcd.h for some steps, keeping every result until the end, and prints their sums.
 * The weight moves halfway. The argument is a device's ordinal. */
#include <stdio.h>
#include <stdlib.h>

#include "gcd.h"

enum { STEPS = 12, SIDE = 8, COUNT = SIDE * SIDE };

static gcd_device *device;
static const int64_t sizes[] = {SIDE, SIDE};

static void check(gcd_status status) {
    if (status == GCD_OK)
        return;
    fprintf(stderr, "%s\n", gcd_last_error());
    exit(EXIT_FAILURE);
}

static gcd_tensor matrix(int seed) {
    float values[COUNT];
    void *memory;
    for (int i = 0; i < COUNT; i++)
        values[i] = (float)((i * 7 + seed * 3) % 11 - 5) / 16;
    check(gcd_device_alloc(device, sizeof values, &memory));
    check(gcd_device_write(device, memory, values, sizeof values));
    gcd_tensor tensor = gcd_tensor_of(memory, GCD_F32, 2, sizes);
    tensor.owned = memory;
    return tensor;
}

static void print_and_free(const gcd_tensor *tensor) {
    float values[COUNT], sum = 0;
    check(gcd_device_read(device, values, tensor->data, sizeof values));
    for (int i = 0; i < COUNT; i++)
        sum += values[i] * (float)(i + 1);
    printf("%a\n", sum);
    gcd_device_free(device, tensor->owned);
}

static gcd_program *compile(void) {
    gcd_graph *graph = gcd_graph_new();
    gcd_value y = gcd_graph_input(graph, GCD_F32, 2, sizes);
    gcd_value w = gcd_graph_parameter(graph, GCD_F32, 2, sizes);
    for (int layer = 0; layer < 2; layer++)
        y = gcd_graph_call(graph, "aten.tanh(%v)", gcd_graph_call(graph, "aten.mm(%v, %v)", y, w));
    gcd_graph_output(graph, y);
    gcd_program *program;
    gcd_status status = gcd_compile(device, graph, &program);
    gcd_graph_free(graph);
    check(status);
    return program;
}

int main(int argc, char **argv) {
    check(gcd_device_open(argc > 1 ? (int)strtol(argv[1], NULL, 10) : 0, &device));
    gcd_program *program = compile();
    gcd_tensor weights[] = {matrix(100), matrix(101)}, kept[STEPS][3];
    for (int step = 0; step < STEPS; step++) {
        gcd_tensor inputs[] = {matrix(step), weights[step >= STEPS / 2]}, gradients[2];
        gcd_tape *tape;
        check(gcd_forward(program, inputs, 2, &kept[step][0], 1, &tape, NULL));
        check(gcd_backward(tape, &inputs[0], 1, gradients, 2, NULL));
        kept[step][1] = gradients[1];
        kept[step][2] = inputs[0];
    }
    gcd_program_free(program);
    for (int i = 0; i < STEPS * 3; i++)
        print_and_free(&kept[i / 3][i % 3]);
    for (int i = 0; i < 2; i++)
        gcd_device_free(device, weights[i].owned);
    gcd_device_close(device);
    return EXIT_SUCCESS;
}
