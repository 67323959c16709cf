/* It works on copies in float64. A plain convolution takes a *wide* tensor to a *narrow* one, and a
 * transposed one has the same terms, the other way round. */
#include "client/lib/device/emu/convolve.h"

#include <string.h>

static int64_t count_of(const Convolution *c, const Image *x) {
    int64_t count = 1;
    for (int d = 0; d < c->rank; d++)
        count *= x->sizes[d];
    return count;
}

size_t emu_convolution_scratch_bytes(const Convolution *c) {
    int64_t count = count_of(c, &c->input) + count_of(c, &c->weight) + count_of(c, &c->out);
    return (size_t)count * sizeof(double);
}

/* Returns where it ends. */
static double *widen(const Convolution *c, const Image *x, double *to) {
    for (int64_t i = 0, count = count_of(c, x); i < count; i++)
        *to++ = dtype_read(c->dtype, x->data, i);
    return to;
}

typedef struct {
    const Image *wide, *narrow;
    double *wide_data, *narrow_data, *weights;
} Terms;

/* The pointers are at one position and one tap. */
static void add_channels(const Convolution *c, Terms t) {
    int64_t inputs = c->weight.sizes[1], outputs = c->weight.sizes[0] / c->groups;
    for (int64_t o = 0; o < c->weight.sizes[0]; o++) {
        double *narrow = t.narrow_data + o * t.narrow->strides[1], sum = 0;
        for (int64_t i = 0; i < inputs; i++) {
            double weight = t.weights[o * c->weight.strides[0] + i * c->weight.strides[1]];
            double *wide = t.wide_data + (o / outputs * inputs + i) * t.wide->strides[1];
            if (c->transposed)
                *wide += weight * *narrow;
            else
                sum += weight * *wide;
        }
        *narrow += sum;
    }
}

/* Each position along dimension d and those after it, with each tap. */
static void add_places(const Convolution *c, Terms t, int d) {
    if (d == c->rank || d == CONVOLUTION_RANK) {
        add_channels(c, t);
        return;
    }
    for (int64_t place = 0; place < t.narrow->sizes[d]; place++) {
        for (int64_t tap = 0; tap < c->weight.sizes[d]; tap++) {
            int64_t at = place * c->stride[d - 2] + tap * c->dilation[d - 2] - c->padding[d - 2];
            if (at >= 0 && at < t.wide->sizes[d])
                add_places(c,
                           (Terms){t.wide, t.narrow, t.wide_data + at * t.wide->strides[d],
                                   t.narrow_data + place * t.narrow->strides[d],
                                   t.weights + tap * c->weight.strides[d]},
                           d + 1);
        }
    }
}

void emu_convolve(const Convolution *c, double *scratch) {
    double *input = scratch, *weights = widen(c, &c->input, input),
           *out = widen(c, &c->weight, weights);
    int64_t count = count_of(c, &c->out);
    memset(out, 0, (size_t)count * sizeof *out);
    for (int64_t n = 0; n < c->input.sizes[0]; n++) {
        double *from = input + n * c->input.strides[0], *to = out + n * c->out.strides[0];
        add_places(c,
                   c->transposed ? (Terms){&c->out, &c->input, to, from, weights}
                                 : (Terms){&c->input, &c->out, from, to, weights},
                   2);
    }
    for (int64_t i = 0; i < count; i++)
        dtype_write(c->dtype, c->out.data, i, out[i]);
}
