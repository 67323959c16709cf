/* Losses. Cross entropy arrives as a log-softmax and then nll_loss. */
#include "daemon/compiler/lower/rule.h"

/* PyTorch's numbers for the argument `reduction`. */
enum { EACH_LOSS, MEAN, SUM };

static Node *pass_on(Pullback *d, int operand) {
    return operand ? NULL : d->g;
}

bool formula_is_cross_entropy(const Node *node) {
    return node->with.derivative == pass_on;
}

/* `parts` are those of a cross entropy, whose first this fills in; or NULL. */
static Node *reduce_losses(CallSite *s, int position, Node *losses, Node *total_weight,
                           Node **parts) {
    int64_t reduction = arg_int(s, position, MEAN);
    if (reduction < EACH_LOSS || reduction > SUM)
        INVALID(s, "the reduction must be 0 (none), 1 (mean) or 2 (sum)");
    if (reduction == EACH_LOSS)
        return losses;
    Axes all = axes_all(losses->sizes.rank);
    Node *sum = ir_squeeze(s->ir, ir_reduce(s->ir, OP_ADD, losses, all), all);
    if (parts) {
        parts[ENTROPY_SUM] = sum;
        sum = ir_derived(s->ir, (Attributes){.derivative = pass_on}, ENTROPY_PARTS, parts);
    }
    return reduction == MEAN ? op2(s, OP_DIV, sum, total_weight) : sum;
}

/* A gradient is rounded to it on its way back. */
static DType dtype_before_widening(const Node *x) {
    while (ir_is_transparent(x))
        x = x->operands[0];
    return x->dtype;
}

/* x at the class that `target` names, which has size 1 along `dim`. Its gradient is worked out for
 * each class, with no scatter, and goes straight to a log-softmax's input: so backward reads the
 * logits once, and no log-probability is stored. */
static Node *pick_class(CallSite *s, Node *x, int dim, Node *target) {
    Node *indices[MAX_DIMS], *logits, *logarithms;
    for (int d = 0; d < x->sizes.rank; d++)
        indices[d] = d == dim ? target : ir_iota(s->ir, target->sizes, d);
    Node *picked = ir_gather(s->ir, x, target->sizes, indices);
    Node *named = op2(s, OP_EQ, ir_iota(s->ir, x->sizes, dim), target);
    if (!formula_is_log_softmax(x, dim, &logits, &logarithms))
        return site_slope(s, picked, x, NULL, named);
    Node *chances = formula_exp(s, logarithms, dtype_before_widening(logits));
    Node *slope = op2(s, OP_SUB, cast(s, named, logits->dtype), chances);
    return site_slope(s, picked, logits, slope, NULL);
}

static Node *nll_loss(CallSite *s) {
    Ir *ir = s->ir;
    Node *x = arg_float(s, 0), *target = arg_tensor(s, 1), *weights = arg_optional(s, 2);
    int dim = x->sizes.rank > 1;
    Dims others = dims_select(&x->sizes, ~(1u << dim));
    if (!x->sizes.rank || !dims_equal(&target->sizes, &others) ||
        (target->dtype != I64 && target->dtype != U8))
        INVALID(s, "the target must be an i64%s", dims_text(ir->arena, &others));
    if (weights && !dims_equal(&weights->sizes, &DIMS(x->sizes.at[dim])))
        INVALID(s, "there must be one weight for each class");
    target = ir_unsqueeze(ir, cast(s, target, I64), dim);
    Node *counts = op2(s, OP_NE, target, ir_size(ir, arg_size(s, 4, ir_int(ir, -100))));
    target = ir_check(ir, where(s, counts, target, like(s, target, 0)), x->sizes.at[dim]);

    Node *losses = op1(s, OP_NEG, pick_class(s, x, dim, target)), *zero = like(s, losses, 0);
    Node *weight =
        weights ? ir_gather(ir, cast(s, ir_detach(ir, weights), x->dtype), target->sizes, &target)
                : like(s, losses, 1);
    losses = ir_squeeze(ir, where(s, counts, mul(s, losses, weight), zero), 1u << dim);
    Axes all = axes_all(x->sizes.rank);
    Node *total = ir_squeeze(ir, ir_reduce(ir, OP_ADD, where(s, counts, weight, zero), all), all);
    DType dtype = arg_tensor(s, 0)->dtype;
    bool has_total = arg_int(s, 3, MEAN) != EACH_LOSS || !dim;
    site_yield(s,
               has_total ? cast(s, total, dtype) : ir_constant(ir, dtype, (Dims){0}, (Number){0}));
    Node *parts[ENTROPY_PARTS] = {NULL, NULL, target, counts, weight}, *logarithms;
    bool is_entropy = x->sizes.rank == 2 &&
                      formula_is_log_softmax(x, dim, &parts[ENTROPY_LOGITS], &logarithms) &&
                      parts[ENTROPY_LOGITS]->dtype == x->dtype;
    return cast(s, reduce_losses(s, 3, losses, total, is_entropy ? parts : NULL), dtype);
}

static DType float_dtype(CallSite *s) {
    DType dtype = site_promote(s, 0, 1);
    if (!dtype_is_float(dtype))
        INVALID(s, "it needs a float dtype");
    return dtype;
}

static Node *finish(CallSite *s, int position, Node *losses, DType dtype) {
    Node *count = ir_count(s->ir, losses, axes_all(losses->sizes.rank));
    return cast(s, reduce_losses(s, position, losses, count, NULL), dtype);
}

static Node *mse_loss(CallSite *s) {
    DType dtype = float_dtype(s);
    Node *error = op2(s, OP_SUB, arg_operand(s, 0, dtype), arg_operand(s, 1, dtype));
    return finish(s, 2, mul(s, error, error), dtype);
}

/* Huber's loss is the smooth one times its width. */
enum { HUBER = 1 };

static Node *smooth_l1_loss(CallSite *s) {
    DType dtype = float_dtype(s);
    double width = arg_real(s, 3, 1), scale = s->rule->variant == HUBER ? width : 1;
    if (!(width > 0))
        UNSUPPORTED(s, "its quadratic part has no width");
    Node *error = op2(s, OP_SUB, arg_operand(s, 0, dtype), arg_operand(s, 1, dtype));
    Node *size = op1(s, OP_ABS, error), *near = opk(s, OP_LT, size, width);
    Node *losses = where(s, near, opk(s, OP_MUL, mul(s, size, size), 0.5 / width),
                         opk(s, OP_SUB, size, width / 2));
    Node *slope = opk(s, OP_MIN, opk(s, OP_MAX, opk(s, OP_DIV, error, width), -1), 1);
    return finish(s, 2, opk(s, OP_MUL, site_slope(s, losses, error, slope, NULL), scale), dtype);
}

static Node *binary_cross_entropy_with_logits(CallSite *s) {
    DType dtype = arg_tensor(s, 1)->dtype;
    Node *x = arg_operand(s, 0, dtype), *target = arg_float(s, 1);
    Node *logarithm = formula_log_sigmoid(s, x);
    if (!arg_is_none(s, 3)) {
        Node *extra = opk(s, OP_SUB, ir_detach(s->ir, arg_operand(s, 3, dtype)), 1);
        logarithm = mul(s, logarithm, opk(s, OP_ADD, mul(s, extra, target), 1));
    }
    Node *losses = op2(s, OP_SUB, mul(s, kop(s, OP_SUB, 1, target), x), logarithm);
    if (!arg_is_none(s, 2))
        losses = mul(s, losses, ir_detach(s->ir, arg_operand(s, 2, dtype)));
    return finish(s, 4, losses, dtype);
}

const Rule loss_rules[] = {
    {"nll_loss nll_loss_forward nll_loss2d nll_loss2d_forward", 5, nll_loss},
    {"mse_loss", 3, mse_loss},
    {"smooth_l1_loss", 4, smooth_l1_loss},
    {"huber_loss", 4, smooth_l1_loss, .variant = HUBER},
    {"binary_cross_entropy_with_logits", 5, binary_cross_entropy_with_logits},
    {0},
};
