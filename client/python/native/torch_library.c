/* Library steps, as calls to PyTorch's shim. artifact.proto has the order of their operands and
 * results. Each function here returns the shim's status. */
#include "client/python/native/torch_host.h"
#include "common/plan/plan.h"

enum { MOST_OPERANDS = 9, MOST_RESULTS = 7 };

typedef struct {
    const Shim *shim;
    const Gcd__Library *op;
    const Tensor *operands;
    Handle in[MOST_OPERANDS], out[MOST_RESULTS]; /* `out` ends in results that no plan wants */
    Handle undefined;
} ShimCall;

static int32_t convolve(ShimCall *c) {
    const Gcd__Library *op = c->op;
    int64_t rank = ((int64_t)op->n_integers - 2) / 4, groups = op->integers[1];
    int32_t transposed = (int32_t)op->integers[0];
    Ints stride = op->integers + 2, padding = stride + rank, dilation = padding + rank,
         extra = dilation + rank;
    if (!op->backward)
        return c->shim->convolution(c->in[0], c->in[1], NULL, stride, rank, padding, rank, dilation,
                                    rank, transposed, extra, rank, groups, &c->out[0]);
    const int32_t wanted[] = {op->wanted & 1 ? 1 : 0, op->wanted & 2 ? 1 : 0, 0};
    return c->shim->convolution_backward(c->in[0], c->in[1], c->in[2], NULL, 0, stride, rank,
                                         padding, rank, dilation, rank, transposed, extra, rank,
                                         groups, wanted, 3, &c->out[0], &c->out[1], &c->out[2]);
}

static int32_t multiply_scaled(ShimCall *c) {
    Handle *in = c->in, *bias = c->op->n_operands > 4 ? &in[4] : NULL;
    int32_t dtype = c->shim->dtypes[c->op->results[0]->type->dtype];
    return c->shim->scaled_mm(in[0], in[1], in[2], in[3], bias, NULL, &dtype,
                              (int32_t)c->op->integers[0], &c->out[0]);
}

static int32_t attend(ShimCall *c) {
    const Shim *shim = c->shim;
    const Gcd__Library *op = c->op;
    Handle *in = c->in, *out = c->out, *bias = op->n_operands > 3 ? &in[3] : NULL;
    double dropout = op->reals[0], *scale = op->n_reals > 1 ? &op->reals[1] : NULL;
    int32_t causal = (int32_t)op->integers[0], trains = op->wanted > 1;
    int64_t lengths[2];
    if (op->op == GCD__LIBRARY__OP__ATTENTION_CUDNN && shim->cudnn_attention)
        return shim->cudnn_attention(in[0], in[1], in[2], bias, trains, dropout, causal, false,
                                     scale, &out[0], &out[1], &out[4], &out[5], &lengths[0],
                                     &lengths[1], &out[2], &out[3], &out[6]);
    if (op->op == GCD__LIBRARY__OP__ATTENTION_FLASH && shim->flash_attention)
        return shim->flash_attention(in[0], in[1], in[2], dropout, causal, false, scale, &out[0],
                                     &out[1], &out[4], &out[5], &lengths[0], &lengths[1], &out[2],
                                     &out[3], &out[6]);
    if (op->op == GCD__LIBRARY__OP__ATTENTION_EFFICIENT && shim->efficient_attention)
        return shim->efficient_attention(in[0], in[1], in[2], bias, trains, dropout, causal, scale,
                                         &out[0], &out[1], &out[2], &out[3]);
    if (op->op == GCD__LIBRARY__OP__ATTENTION_CPU && shim->cpu_attention)
        return shim->cpu_attention(in[0], in[1], in[2], dropout, causal, bias, scale, &out[0],
                                   &out[1]);
    return -1;
}

static int32_t attend_backward(ShimCall *c) {
    const Shim *shim = c->shim;
    const Gcd__Library *op = c->op;
    if (shim->new_uninitialized_tensor(&c->undefined))
        return -1;
    size_t first = 2 + plan_token_count(op->op);
    Handle g = c->in[0], y = c->in[1], sums = c->in[2], seed = c->in[3], offset = c->in[4],
           none = c->undefined;
    Handle q = c->in[first], k = c->in[first + 1], v = c->in[first + 2], bias = c->in[first + 3],
           *out = c->out;
    int64_t queries = c->operands[first].sizes[2], keys = c->operands[first + 1].sizes[2];
    double dropout = op->reals[0], *scale = op->n_reals > 1 ? &op->reals[1] : NULL;
    int32_t causal = (int32_t)op->integers[0];
    if (op->op == GCD__LIBRARY__OP__ATTENTION_CUDNN && shim->cudnn_backward)
        return shim->cudnn_backward(g, q, k, v, y, sums, seed, offset, bias ? bias : none, none,
                                    none, queries, keys, dropout, causal, scale, &out[0], &out[1],
                                    &out[2]);
    if (op->op == GCD__LIBRARY__OP__ATTENTION_FLASH && shim->flash_backward)
        return shim->flash_backward(g, q, k, v, y, sums, none, none, queries, keys, dropout, causal,
                                    seed, offset, scale, &out[0], &out[1], &out[2]);
    if (op->op == GCD__LIBRARY__OP__ATTENTION_EFFICIENT && shim->efficient_backward)
        return shim->efficient_backward(g, q, k, v, bias ? bias : none, y, sums, seed, offset,
                                        dropout, (const int32_t[]){1, 1, 1, 0}, 4, causal, scale,
                                        &out[0], &out[1], &out[2], &out[3]);
    if (op->op == GCD__LIBRARY__OP__ATTENTION_CPU && shim->cpu_backward)
        return shim->cpu_backward(g, q, k, v, y, sums, dropout, causal, bias ? &bias : NULL, scale,
                                  &out[0], &out[1], &out[2]);
    return -1;
}

static int32_t call_shim(ShimCall *c) {
    switch (c->op->op) {
    case GCD__LIBRARY__OP__CONVOLUTION: return convolve(c);
    case GCD__LIBRARY__OP__SCALED_PRODUCT: return multiply_scaled(c);
    default: return c->op->backward ? attend_backward(c) : attend(c);
    }
}

bool torch_library(Host *base, const Gcd__Library *op, HostCall *call, Error *error) {
    TorchHost *host = (TorchHost *)base;
    ShimCall c = {host->shim, op, call->operands};
    bool done = true;
    for (size_t i = 0; done && i < call->operand_count; i++)
        done = (c.in[i] = torch_view(host, &call->operands[i], error));
    if (done && call_shim(&c))
        done = error_set(error, ERROR_DEVICE, "PyTorch's %s failed, and printed why",
                         plan_library_name(op->op));
    torch_drop(host, c.undefined);
    for (size_t i = 0; i < MOST_OPERANDS; i++)
        torch_drop(host, c.in[i]);
    for (size_t i = 0, wanted = 0; i < MOST_RESULTS; i++) {
        if (done && (op->wanted >> i & 1))
            c.out[wanted++] = c.out[i];
        else
            torch_drop(host, c.out[i]);
    }
    return done && torch_adopt_all(host, c.out, call, error);
}
