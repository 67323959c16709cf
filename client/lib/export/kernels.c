#include "client/lib/export/kernels.h"

#include "client/lib/run/size_classes.h"

/* Beyond these a call gets the general plan, which is only slower. */
enum { MAX_VARIANTS = 32, MAX_PROBES = 4096 };

/* The least value of each size class, and the least that has none. */
static const int64_t probes[] = {2, 3, 5, 9, FEW_ROWS + 1};

/* Probe `number` has a digit for each symbol. False if it has more digits than there are symbols.
 */
static bool choose_symbols(const Plan *plan, size_t number, int64_t *symbols) {
    for (size_t s = 0; s < plan->n_symbols; s++, number /= COUNT_OF(probes)) {
        const Symbol *symbol = plan->symbols[s];
        int64_t value = probes[number % COUNT_OF(probes)];
        symbols[s] = value < symbol->min ? symbol->min : value > symbol->max ? symbol->max : value;
    }
    return !number;
}

static bool has_class(const Program *program, const int64_t *bounds) {
    for (const Variant *v = program->first; v; v = v->next)
        if (size_classes_match(v, bounds))
            return true;
    return false;
}

static void add_size_classes(Arena *arena, Program *program) {
    const Plan *plan = program_plan(program, FORWARD);
    int64_t *symbols = NEW_ARRAY(arena, int64_t, plan->n_symbols);
    int64_t *values = NEW_ARRAY(arena, int64_t, plan->n_exprs);
    Needs needs = {FORWARD};
    Variant *last = program->first;
    Error error;
    for (size_t n = 0, count = 1;
         n < MAX_PROBES && count < MAX_VARIANTS && choose_symbols(plan, n, symbols); n++) {
        if (!size_evaluate(plan->exprs, plan->n_exprs, symbols, values))
            continue;
        needs.bounds = size_classes_of(arena, plan, values);
        if (has_class(program, needs.bounds))
            continue;
        if (!(last = program_next_variant(program, last, &needs, &error)))
            arena_raise(arena, &error);
        count++;
    }
}

/* How the daemon came by a variant is left out, so that one graph always gives the same bytes. */
Bytes kernels_pack(Arena *arena, Program *program) {
    Gcd__Kernels *kernels = MESSAGE(arena, kernels);
    add_size_classes(arena, program);
    for (const Variant *v = program->first; v; v = v->next) {
        Gcd__Kernels__Variant *stored = MESSAGE(arena, kernels__variant);
        Gcd__Compiled compiled = *v->compiled;
        compiled.source = GCD__COMPILED__SOURCE__MISS;
        compiled.uncached = "";
        stored->n_bounds = v->options->n_bounds;
        stored->bounds = v->options->bounds;
        stored->compiled = wire_pack(arena, &compiled.base);
        ADD(arena, kernels, variants, stored);
    }
    return wire_pack(arena, &kernels->base);
}
