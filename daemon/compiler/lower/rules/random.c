/* Dropout and other random ops. Their bits follow from the graph's seed, the call's position and
 * the element's index, so backward draws them again and no mask is saved. */
#include <math.h>

#include "daemon/compiler/lower/rule.h"

static Node *draw(const CallSite *s, DType dtype, Dims sizes) {
    if (!s->seed)
        UNSUPPORTED(s, "it draws random numbers, and the graph has no seed");
    return ir_add(
        s->ir, (Node){OP_RANDOM, dtype, sizes, 1, (Node *[]){s->seed}, {.position = s->ir->call}});
}

/* True with probability 1 - chance. Half as many bits cost half as much, and are used where they
 * get both outcomes right to a part in a thousand. */
static Node *survives(const CallSite *s, Dims sizes, double chance) {
    if (!(chance >= 0 && chance <= 1))
        INVALID(s, "the probability must be between 0 and 1");
    double coarse = round(ldexp(chance, 16));
    bool is_short = fabs(ldexp(coarse, -16) - chance) <= 1e-3 * fmin(chance, 1 - chance);
    return kop(s, OP_LE, is_short ? coarse : round(ldexp(chance, 32)),
               draw(s, is_short ? I32 : I64, sizes));
}

Node *formula_dropout(const CallSite *s, Node *x, double probability, Node **kept) {
    Node *mask = probability == 0 ? ir_constant(s->ir, BOOL, x->sizes, number_of(BOOL, 1))
                                  : survives(s, x->sizes, probability);
    if (kept)
        *kept = mask;
    /* A product, as in eager, where a dropped NaN stays one. */
    double scale = probability < 1 ? 1 / (1 - probability) : 0;
    return mul(s, x, where(s, mask, like(s, x, scale), like(s, x, 0)));
}

static Node *native_dropout(CallSite *s) {
    Node *kept, *y = formula_dropout(s, arg_float(s, 0),
                                     arg_bool(s, 2, true) ? arg_real(s, 1, 0.5) : 0, &kept);
    site_yield(s, kept);
    return cast(s, y, arg_tensor(s, 0)->dtype);
}

/* Where it does nothing, it gives its argument itself. */
static Node *dropout(CallSite *s) {
    return arg_bool(s, 2, true) && arg_real(s, 1, 0.5) != 0 ? native_dropout(s) : arg_tensor(s, 0);
}

static Node *bernoulli(CallSite *s) {
    Node *x = arg_tensor(s, 0);
    return cast(s, survives(s, x->sizes, 1 - arg_real(s, 1, 0.5)), x->dtype);
}

/* Marks the overload that takes a tensor, not sizes. */
enum { LIKE = 1 };

/* It takes as many bits as the dtype holds, so that none rounds up to 1. */
static Node *uniform(CallSite *s) {
    static const int digits[DTYPE_COUNT] = {[F16] = 11, [BF16] = 8, [F32] = 24};
    const Node *model = s->rule->variant == LIKE ? arg_tensor(s, 0) : NULL;
    DType dtype = arg_dtype(s, 1, model ? model->dtype : site_float(s, I64));
    Dims sizes = model ? model->sizes : arg_sizes(s, 0);
    if (!digits[dtype])
        UNSUPPORTED(s, "it draws %s", dtype_info(dtype)->name);
    for (int d = 0; d < sizes.rank; d++)
        if (sizes.at[d]->min < 0)
            INVALID(s, "size %d may be negative", d);
    Node *bits = cast(s, opk(s, OP_SHIFT_RIGHT, draw(s, I64, sizes), 32 - digits[dtype]), I32);
    return cast(s, opk(s, OP_MUL, cast(s, bits, F32), ldexp(1, -digits[dtype])), dtype);
}

const Rule random_rules[] = {
    {"dropout", 3, dropout, .flags = DRAWS | DROPS},
    {"native_dropout", 3, native_dropout, .flags = DRAWS | DROPS},
    {"bernoulli.p bernoulli.float", 3, bernoulli, .flags = DRAWS},
    {"rand", 5, uniform, .flags = DRAWS},
    {"rand_like", 6, uniform, .variant = LIKE, .flags = DRAWS},
    {0},
};
