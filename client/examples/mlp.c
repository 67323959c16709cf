/* A two-layer perceptron through libgcd, checked against plain C.
 *
 *     cc mlp.c $(pkg-config --cflags --libs gcd) -lm -o mlp && ./mlp
 */
#include <gcd.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 4, IN = 32, HIDDEN = 64, OUT = 8 };

static float x[BATCH * IN], w1[HIDDEN * IN], b1[HIDDEN], w2[OUT * HIDDEN], b2[OUT];

static const struct {
    float *data;
    size_t bytes;
    int rank;
    int64_t sizes[2];
} arrays[] = {
    {x, sizeof x, 2, {BATCH, IN}}, {w1, sizeof w1, 2, {HIDDEN, IN}},
    {b1, sizeof b1, 1, {HIDDEN}},  {w2, sizeof w2, 2, {OUT, HIDDEN}},
    {b2, sizeof b2, 1, {OUT}},
};
enum { INPUTS = sizeof arrays / sizeof *arrays };

static void check(gcd_status status) {
    if (status != GCD_OK) {
        fprintf(stderr, "mlp: %s\n", gcd_last_error());
        exit(1);
    }
}

static gcd_program *compile(gcd_device *device) {
    gcd_graph *graph = gcd_graph_new();
    gcd_value in[INPUTS];
    for (int i = 0; i < INPUTS; i++)
        in[i] = gcd_graph_input(graph, GCD_F32, arrays[i].rank, arrays[i].sizes);
    gcd_value h = gcd_graph_call(graph, "aten.linear(%v, %v, %v)", in[0], in[1], in[2]);
    h = gcd_graph_call(graph, "aten.tanh(%v)", h);
    gcd_graph_output(graph, gcd_graph_call(graph, "aten.linear(%v, %v, %v)", h, in[3], in[4]));

    gcd_program *program;
    check(gcd_compile(device, graph, &program));
    gcd_graph_free(graph);
    return program;
}

static double expected(int row, int column) {
    double y = b2[column];
    for (int h = 0; h < HIDDEN; h++) {
        double sum = b1[h];
        for (int i = 0; i < IN; i++)
            sum += x[row * IN + i] * w1[h * IN + i];
        y += tanh(sum) * w2[column * HIDDEN + h];
    }
    return y;
}

int main(void) {
    gcd_device *device;
    if (gcd_device_open(0, &device) != GCD_OK)
        check(gcd_device_open(GCD_EMULATOR, &device));
    gcd_program *program = compile(device);

    gcd_tensor inputs[INPUTS], output;
    for (int i = 0; i < INPUTS; i++) {
        void *memory;
        for (size_t k = 0; k < arrays[i].bytes / sizeof(float); k++)
            arrays[i].data[k] = sinf((float)(k * k + (size_t)i)) / 4;
        check(gcd_device_alloc(device, arrays[i].bytes, &memory));
        check(gcd_device_write(device, memory, arrays[i].data, arrays[i].bytes));
        inputs[i] = gcd_tensor_of(memory, GCD_F32, arrays[i].rank, arrays[i].sizes);
    }
    float y[BATCH * OUT];
    check(gcd_run(program, inputs, INPUTS, &output, 1, NULL));
    check(gcd_device_read(device, y, output.data, sizeof y));

    int wrong = 0;
    for (int k = 0; k < BATCH * OUT; k++)
        wrong += !(fabs(y[k] - expected(k / OUT, k % OUT)) < 1e-5);
    printf("%s: %d of %d results agree with plain C\n", gcd_device_target(device),
           BATCH * OUT - wrong, BATCH * OUT);

    gcd_device_free(device, output.owned);
    for (int i = 0; i < INPUTS; i++)
        gcd_device_free(device, inputs[i].data);
    gcd_program_free(program);
    gcd_device_close(device);
    return wrong != 0;
}
