#include "client/lib/run/size_classes.h"

#include <string.h>

#include "common/size.h"

static void mark(bool *marks, Size size) {
    if (!size_is_constant(size))
        marks[size_entry(size)] = true;
}

static int64_t class_of(int64_t value) {
    int64_t bound = 2;
    while (bound < value && bound < FEW_ROWS)
        bound *= 2;
    return value <= bound ? bound : 0;
}

int64_t *size_classes_of(Arena *arena, const Plan *plan, const int64_t *values) {
    bool *is_in_few = NULL;
    for (size_t i = 0; i < plan->n_few_extents; i++) {
        if (size_value(plan->few_extents[i], values) > FEW_ROWS)
            continue;
        is_in_few = is_in_few ? is_in_few : NEW_ARRAY(arena, bool, plan->n_exprs);
        mark(is_in_few, plan->few_extents[i]);
    }
    int64_t *bounds = is_in_few ? NEW_ARRAY(arena, int64_t, plan->n_symbols) : NULL;
    for (size_t i = plan->n_exprs; bounds && i-- > 0;) {
        const SizeExpr *e = plan->exprs[i];
        if (is_in_few[i] && e->op == GCD__SIZE_EXPR__OP__SYMBOL) {
            bounds[e->a] = class_of(values[i]);
        } else if (is_in_few[i] && e->op != GCD__SIZE_EXPR__OP__CONSTANT) {
            mark(is_in_few, e->a);
            mark(is_in_few, e->b);
        }
    }
    return bounds;
}

bool size_classes_match(const Variant *variant, const int64_t *bounds) {
    const Options *options = variant->options;
    if (!bounds || !options->n_bounds)
        return !bounds && !options->n_bounds;
    return !memcmp(options->bounds, bounds, options->n_bounds * sizeof *bounds);
}
