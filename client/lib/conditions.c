#include "client/lib/conditions.h"

#include <inttypes.h>
#include <stdlib.h>

static Fit evaluate(Arena *arena, const Variant *v, const Tensor *inputs) {
    const Plan *plan = v->artifact->forward;
    Fit fit = {v, NEW_ARRAY(arena, int64_t, plan->n_symbols),
               NEW_ARRAY(arena, int64_t, plan->n_exprs)};
    for (size_t s = 0; s < plan->n_symbols; s++) {
        const Binding *at = &v->bindings[s];
        const Symbol *symbol = plan->symbols[s];
        int64_t value = fit.symbols[s] = at->kind == NOWHERE ? symbol->min
                                         : at->kind == IN_STRIDE
                                             ? inputs[at->input].strides[at->dim]
                                             : inputs[at->input].sizes[at->dim];
        if (value < symbol->min || value > symbol->max)
            arena_fail(arena, ERROR_INVALID,
                       "input %zu makes symbol %zu %" PRId64 ", outside its range of %" PRId64
                       " to %" PRId64,
                       at->input, s, value, symbol->min, symbol->max);
    }
    if (!size_evaluate(plan->exprs, plan->n_exprs, fit.symbols, fit.values))
        arena_fail(arena, ERROR_INVALID, "the inputs' sizes overflow 64 bits");
    return fit;
}

static void check_types(Arena *arena, const Fit *fit, const Tensor *inputs) {
    const Plan *plan = fit->variant->artifact->forward;
    for (size_t i = 0; i < plan->n_inputs; i++) {
        const Input *input = plan->inputs[i]->input;
        Tensor wanted;
        bool matches;
        if (input->kind_case == GCD__INPUT__KIND_TENSOR) {
            tensor_of_type(&wanted, input->tensor, fit->values);
            matches = tensor_matches(&inputs[i], &wanted);
        } else {
            wanted = (Tensor){.sizes = {size_value(input->scalar, fit->values)}};
            matches = !inputs[i].dtype && inputs[i].sizes[0] == wanted.sizes[0];
        }
        if (!matches)
            arena_fail(arena, ERROR_INVALID, "input %zu is %s, and the graph takes %s", i,
                       tensor_text(arena, &inputs[i]), tensor_text(arena, &wanted));
        if (wanted.dtype && !inputs[i].memory.data && tensor_span(&wanted))
            arena_fail(arena, ERROR_INVALID, "input %zu has no memory", i);
    }
}

typedef struct {
    uintptr_t start, end;
    size_t input;
} Extent;

static int by_start(const void *a, const void *b) {
    const Extent *x = a, *y = b;
    return (x->start > y->start) - (x->start < y->start);
}

static void check_overlap(Arena *arena, const Plan *plan, const Tensor *inputs) {
    LIST(Extent) extents = {0};
    bool mutates = false;
    for (size_t i = 0; i < plan->n_inputs; i++)
        mutates |= plan->inputs[i]->mutated;
    for (size_t i = 0; mutates && i < plan->n_inputs; i++) {
        uintptr_t start = (uintptr_t)inputs[i].memory.data;
        uintptr_t bytes =
            (uintptr_t)tensor_span(&inputs[i]) * (uintptr_t)dtype_info(inputs[i].dtype)->bytes;
        if (bytes)
            PUSH(arena, extents, ((Extent){start, start + bytes, i}));
    }
    if (!extents.count)
        return;
    qsort(extents.at, extents.count, sizeof(Extent), by_start);
    /* A mutated input that is passed has met nothing, so only the one that reaches furthest counts.
     */
    for (size_t i = 1, furthest = 0; i < extents.count; i++) {
        const Extent *a = &extents.at[furthest], *b = &extents.at[i];
        if (b->start < a->end &&
            (plan->inputs[a->input]->mutated || plan->inputs[b->input]->mutated))
            arena_fail(arena, ERROR_UNSUPPORTED,
                       "inputs %zu and %zu overlap, and the graph writes to one", a->input,
                       b->input);
        furthest = b->end > a->end ? i : furthest;
    }
}

Fit conditions_fit(Arena *arena, Program *program, const Tensor *inputs, size_t count) {
    const Plan *plan = program_plan(program);
    if (count != plan->n_inputs)
        arena_fail(arena, ERROR_INVALID, "the graph takes %zu inputs, not %zu", plan->n_inputs,
                   count);
    Variant *v = program->first;
    Fit fit = evaluate(arena, v, inputs);
    check_types(arena, &fit, inputs);
    check_overlap(arena, plan, inputs);

    bool *unaligned = NEW_ARRAY(arena, bool, count);
    for (size_t i = 0; i < count; i++)
        unaligned[i] = (uintptr_t)inputs[i].memory.data % ALIGNMENT;
    for (;; fit = evaluate(arena, v, inputs)) {
        bool misaligned = false, wide = false;
        plan = v->artifact->forward;
        for (size_t i = 0; i < count; i++)
            misaligned |= unaligned[i] && plan->inputs[i]->aligned;
        for (size_t i = 0; i < plan->n_narrow_extents; i++)
            wide |= size_value(plan->narrow_extents[i], fit.values) > NARROW_LIMIT;
        if (!misaligned && !wide)
            return fit;
        Error error;
        if (!(v = program_next_variant(program, v, unaligned, wide, &error)))
            arena_raise(arena, &error);
    }
}
