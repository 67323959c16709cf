/* Attention. A graph that names one of PyTorch's fused kernels gets that kernel from the host. The
 * general op, and the others without a host, become a FLASH or else two products and a softmax. */
#include <math.h>

#include "common/plan/plan.h"
#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/lower/rule.h"
#include "daemon/compiler/passes/passes.h"

enum { GENERAL = GCD__LIBRARY__OP__ATTENTION_CPU + 1, ABSENT = 99 };

/* Where each overload has its arguments after query, key and value. */
typedef struct {
    int mask, dropout, causal, scale;
} Signature;

static const Signature signatures[] = {
    [GCD__LIBRARY__OP__ATTENTION_CUDNN] = {3, 5, 6, 8},
    [GCD__LIBRARY__OP__ATTENTION_FLASH] = {ABSENT, 3, 4, 6},
    [GCD__LIBRARY__OP__ATTENTION_EFFICIENT] = {3, 5, 6, 7},
    [GCD__LIBRARY__OP__ATTENTION_CPU] = {5, 3, 4, 6},
    [GENERAL] = {3, 4, 5, 6},
};

/* Some kernels lay a gradient out like its tensor, and the others with the heads inside. */
static Dims gradient_strides(Gcd__Library__Op op, const Node *x) {
    bool follows =
        op == GCD__LIBRARY__OP__ATTENTION_CUDNN || op == GCD__LIBRARY__OP__ATTENTION_FLASH;
    return dims_dense(&x->sizes, follows || x->sizes.rank != 4
                                     ? order_of(&x->sizes, &x->location.strides)
                                     : (Order){{0, 2, 1, 3}});
}

/* Operands: the result, then query, key and value. */
static Node *attention_gradient(Pullback *d, int operand) {
    Ir *ir = d->ir;
    Node *output = d->node->operands[0], *step = output->operands[0];
    const Gcd__Library *forward = step->with.library;
    if (!operand)
        return NULL;
    if (!d->shared) {
        Gcd__Library *library = arena_copy(ir->arena, forward, sizeof *forward);
        library->backward = true;
        Nodes operands = {0};
        PUSH(ir->arena, operands, ir_pin(ir, d->g, output->strides));
        PUSH(ir->arena, operands, output);
        for (size_t i = 1; i <= plan_token_count(forward->op); i++)
            PUSH(ir->arena, operands, ir_result(ir, step, (int)i, NO_DTYPE, (Dims){0}, (Dims){0}));
        for (int i = 0; i < step->count; i++)
            PUSH(ir->arena, operands, step->operands[i]);
        d->shared = ir_library(ir, library, (int)operands.count, operands.at);
    }
    const Node *x = step->operands[operand - 1];
    return ir_result(ir, d->shared, operand - 1, x->dtype, x->sizes,
                     gradient_strides(forward->op, x));
}

bool formula_is_library_attention(const Node *node) {
    return node->with.derivative == attention_gradient;
}

static Node *library_attention(CallSite *s, Signature at, Layout result) {
    Ir *ir = s->ir;
    Gcd__Library *library = MESSAGE(ir->arena, library);
    library->op = (Gcd__Library__Op)s->rule->variant;
    ADD(ir->arena, library, integers, arg_bool(s, at.causal, false));
    ADD(ir->arena, library, reals, arg_real(s, at.dropout, 0));
    if (!arg_is_none(s, at.scale))
        ADD(ir->arena, library, reals, arg_real(s, at.scale, 0));
    bool masked = !arg_is_none(s, at.mask);
    Node *pinned[] = {arg_pinned(s, 0), arg_pinned(s, 1), arg_pinned(s, 2),
                      masked ? arg_pinned(s, at.mask) : NULL};
    Node *step = ir_library(ir, library, 3 + masked, pinned);
    Node *operands[] = {ir_result(ir, step, 0, result.dtype, result.sizes, result.strides),
                        arg_tensor(s, 0), arg_tensor(s, 1), arg_tensor(s, 2)};
    return ir_derived(ir, (Attributes){.derivative = attention_gradient}, 4, operands);
}

Node *formula_share_heads(const CallSite *s, Node *x, const Node *query) {
    int dim = x->sizes.rank - 3;
    if (dim < 0 || x->sizes.rank != query->sizes.rank || expr_is(query->sizes.at[dim], 1))
        return x;
    Dims spread = x->sizes, joined = x->sizes;
    joined.at[dim] = query->sizes.at[dim];
    dims_insert(&spread, dim + 1, expr_div(joined.at[dim], x->sizes.at[dim]));
    return ir_reshape(s->ir, ir_expand(s->ir, ir_unsqueeze(s->ir, x, dim + 1), spread), joined);
}

static Node *spelled_out_attention(CallSite *s, Signature at) {
    Ir *ir = s->ir;
    Node *query = arg_float(s, 0), *mask = arg_optional(s, at.mask);
    Node *key = formula_share_heads(s, arg_float(s, 1), query);
    Node *value = formula_share_heads(s, arg_float(s, 2), query);
    if (query->sizes.rank < 2 || key->sizes.rank < 2 || value->sizes.rank < 2)
        INVALID(s, "query, key and value need at least two dimensions");
    Node *scale = arg_is_none(s, at.scale)
                      ? op1(s, OP_RSQRT, ir_count(s->ir, query, 1u << (query->sizes.rank - 1)))
                      : arg_as(s, at.scale, query->dtype);
    key = ir_transpose(ir, key, key->sizes.rank - 2, key->sizes.rank - 1);
    Node *scores = mul(s, formula_product(s, query, key, NULL), scale);
    int last = scores->sizes.rank - 1;
    if (arg_bool(s, at.causal, false)) {
        Node *seen =
            op2(s, OP_LE, ir_iota(ir, scores->sizes, last), ir_iota(ir, scores->sizes, last - 1));
        scores = where(s, seen, scores, like(s, scores, -INFINITY));
    }
    if (mask && mask->dtype == BOOL)
        mask = where(s, mask, like(s, scores, 0), like(s, scores, -INFINITY));
    if (mask)
        scores = op2(s, OP_ADD, scores, cast(s, mask, scores->dtype));
    Node *weights = formula_softmax(s, scores, scores->sizes.rank - 1, true, scores->dtype);
    weights = formula_dropout(s, weights, arg_real(s, at.dropout, 0), NULL);
    return cast(s, formula_product(s, weights, value, NULL), arg_tensor(s, 0)->dtype);
}

/* NULL where cuBLASLt is faster, or the kernels cannot do it. */
static Node *own_attention(CallSite *s, Signature at) {
    Ir *ir = s->ir;
    Flash flash = {arg_tensor(s, 0), arg_tensor(s, 1), arg_tensor(s, 2)};
    Node *mask = arg_optional(s, at.mask);
    double dropout = arg_real(s, at.dropout, 0);
    if (flash.query->dtype == F32 || (dropout && !(dropout > 0 && dropout < 1 && s->seed)) ||
        arg_is_symbolic(s, at.scale) || !flash_suits(ir, &flash) ||
        !session_applies(ir->session, PASS_FLASH, ir->call))
        return NULL;
    if (mask && mask->dtype == BOOL) {
        Node *zero = ir_constant(ir, F32, mask->sizes, (Number){0});
        mask = where(s, mask, zero, like(s, zero, -INFINITY));
    }
    flash_distinct_heads(ir, &flash.key, &flash.value);
    flash.scale = arg_real(s, at.scale, 1 / sqrt((double)flash.query->sizes.at[3]->min));
    flash_mask_plainly(ir, &flash, mask, arg_bool(s, at.causal, false));
    if (dropout)
        flash_add_dropout(ir, &flash, s->seed, dropout);
    return flash_attend(ir, flash, ir_order(flash.query)).output;
}

static Node *attention(CallSite *s) {
    Signature at = signatures[s->rule->variant];
    bool learns_mask =
        s->lineage && arg_is_tensor(s, at.mask) && arg_value(s, at.mask)->history->lineage;
    Layout stated;
    if (s->rule->variant != GENERAL && s->ir->session->options->hosted && !learns_mask &&
        site_stated(s, &stated))
        return library_attention(s, at, stated);
    /* This kernel alone aligns a causal mask with the last key, not the first. */
    if (s->rule->variant == GCD__LIBRARY__OP__ATTENTION_FLASH && arg_bool(s, at.causal, false))
        UNSUPPORTED(s, "causal flash attention needs PyTorch");
    Node *own = learns_mask ? NULL : own_attention(s, at);
    return own ? own : spelled_out_attention(s, at);
}

enum { ATTENDS = IS_LIBRARY | DROPS | HAS_TOKENS };

const Rule attention_rules[] = {
    {"scaled_dot_product_attention", 8, attention, .variant = GENERAL, .flags = ATTENDS},
    {"_scaled_dot_product_cudnn_attention", 9, attention,
     .variant = GCD__LIBRARY__OP__ATTENTION_CUDNN, .flags = ATTENDS},
    {"_scaled_dot_product_flash_attention", 7, attention,
     .variant = GCD__LIBRARY__OP__ATTENTION_FLASH, .flags = ATTENDS},
    {"_scaled_dot_product_efficient_attention", 8, attention,
     .variant = GCD__LIBRARY__OP__ATTENTION_EFFICIENT, .flags = ATTENDS},
    {"_scaled_dot_product_flash_attention_for_cpu", 7, attention,
     .variant = GCD__LIBRARY__OP__ATTENTION_CPU, .flags = ATTENDS},
    {0},
};
