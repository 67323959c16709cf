/* Dropout. Its bits follow from the graph's seed, the call's position and the element's index, so
 * backward draws them again and no mask is saved. */
#include <math.h>

#include "daemon/compiler/lower/rule.h"

/* True with probability 1 - chance. Half as many bits cost half as much, and are used where they
 * get both outcomes right to a part in a thousand. */
static Node *survives(const Site *s, Dims sizes, double chance) {
    if (!s->seed)
        UNSUPPORTED(s, "it draws random numbers, and the graph has no seed");
    double coarse = round(ldexp(chance, 16));
    bool is_short = fabs(ldexp(coarse, -16) - chance) <= 1e-3 * fmin(chance, 1 - chance);
    Node *bits = ir_add(s->p, (Node){OP_RANDOM,
                                     is_short ? I32 : I64,
                                     sizes,
                                     1,
                                     (Node *[]){s->seed},
                                     {.position = s->p->call}});
    return kop(s, OP_LE, is_short ? coarse : round(ldexp(chance, 32)), bits);
}

Node *formula_dropout(const Site *s, Node *x, double probability, Node **kept) {
    if (!(probability >= 0 && probability <= 1))
        INVALID(s, "the probability must be between 0 and 1");
    Node *mask = probability == 0 ? ir_constant(s->p, BOOL, x->sizes, number_of(BOOL, 1))
                                  : survives(s, x->sizes, probability);
    if (kept)
        *kept = mask;
    /* A product, as in eager, where a dropped NaN stays one. */
    double scale = probability < 1 ? 1 / (1 - probability) : 0;
    return mul(s, x, where(s, mask, like(s, x, scale), like(s, x, 0)));
}

static Node *native_dropout(Site *s) {
    Node *kept, *y = formula_dropout(s, arg_float(s, 0),
                                     arg_bool(s, 2, true) ? arg_real(s, 1, 0.5) : 0, &kept);
    site_yield(s, kept);
    return cast(s, y, arg_tensor(s, 0)->dtype);
}

/* Where it does nothing, it gives its argument itself. */
static Node *dropout(Site *s) {
    return arg_bool(s, 2, true) && arg_real(s, 1, 0.5) != 0 ? native_dropout(s) : arg_tensor(s, 0);
}

const Rule random_rules[] = {
    {"dropout", 3, dropout},
    {"native_dropout", 3, native_dropout},
    {0},
};
