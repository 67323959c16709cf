#include "client/lib/run/conditions.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/run/size_classes.h"
#include "common/plan/plan.h"

static Fit evaluate(Arena *arena, const Variant *v, const Invocation *call) {
    const Plan *plan = v->plans[call->direction];
    const Tensor *inputs = call->inputs;
    Fit fit = {v, plan, NEW_ARRAY(arena, int64_t, plan->n_symbols),
               NEW_ARRAY(arena, int64_t, plan->n_exprs)};
    for (size_t s = 0; s < plan->n_symbols; s++) {
        const Binding *at = &v->bindings[call->direction][s];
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

/* An incoming gradient may have any strides, and so may a saved tensor that a hook has moved. */
static bool restride(Arena *arena, Host *host, Tensor *given, Tensor *wanted) {
    Tensor reshaped = *given;
    Error error;
    memcpy(reshaped.strides, wanted->strides, sizeof reshaped.strides);
    if (!host->adopt || !tensor_matches(&reshaped, wanted))
        return false;
    given->memory.handle = NULL;
    if (!host->adopt(host, reshaped.memory.handle, wanted, &error))
        arena_raise(arena, &error);
    *given = *wanted;
    return true;
}

static void check_types(Arena *arena, const Fit *fit, Host *host, Invocation *call) {
    const Plan *plan = fit->plan;
    for (size_t i = 0; i < plan->n_inputs; i++) {
        const Input *input = plan->inputs[i]->input;
        Tensor wanted, *given = &call->inputs[i];
        bool matches;
        if (!input)
            continue;
        if (input->kind_case == GCD__INPUT__KIND_TENSOR) {
            tensor_of_type(&wanted, input->tensor, fit->values);
            matches = tensor_matches(given, &wanted) ||
                      (call->direction == BACKWARD && restride(arena, host, given, &wanted));
        } else {
            wanted = (Tensor){.sizes = {size_value(input->scalar, fit->values)}};
            matches = !given->dtype && given->sizes[0] == wanted.sizes[0];
        }
        if (!matches)
            arena_fail(arena, ERROR_INVALID, "%s is %s, and the graph takes %s",
                       call->direction == FORWARD ? arena_format(arena, "input %zu", i)
                                                  : "a gradient or a saved tensor",
                       tensor_text(arena, given), tensor_text(arena, &wanted));
        if (wanted.dtype && !given->memory.data && tensor_span(&wanted))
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

static Extent extent_of(const Tensor *inputs, size_t i) {
    uintptr_t start = (uintptr_t)inputs[i].memory.data;
    return (Extent){start, start + tensor_bytes(&inputs[i]), i};
}

static int by_overlap(const void *a, const void *b) {
    const Extent *x = a, *y = b;
    return (x->start >= y->end) - (x->end <= y->start);
}

static void refuse_overlap(Arena *arena, const Extent *a, const Extent *b) {
    bool is_in_order = a->start < b->start || (a->start == b->start && a->input < b->input);
    arena_fail(arena, ERROR_UNSUPPORTED, "inputs %zu and %zu overlap, and the graph writes to one",
               (is_in_order ? a : b)->input, (is_in_order ? b : a)->input);
}

/* Only the mutated inputs are sorted, since they are few beside the weights. */
static void check_overlap(Arena *arena, const Plan *plan, const Tensor *inputs) {
    LIST(Extent) written = {0};
    for (size_t i = 0; i < plan->n_inputs; i++)
        if (plan->inputs[i]->mutated && tensor_bytes(&inputs[i]))
            PUSH(arena, written, extent_of(inputs, i));
    if (!written.count)
        return;
    qsort(written.at, written.count, sizeof(Extent), by_start);
    for (size_t i = 1; i < written.count; i++)
        if (written.at[i].start < written.at[i - 1].end)
            refuse_overlap(arena, &written.at[i - 1], &written.at[i]);
    for (size_t i = 0; i < plan->n_inputs; i++) {
        Extent read = extent_of(inputs, i);
        const Extent *met =
            plan->inputs[i]->mutated || read.start == read.end
                ? NULL
                : bsearch(&read, written.at, written.count, sizeof read, by_overlap);
        if (met)
            refuse_overlap(arena, met, &read);
    }
}

/* Whether the plan takes just those incoming gradients that the call has. */
static bool takes_gradients(const Variant *v, const Invocation *call) {
    for (size_t i = v->artifact->saved; call->direction == BACKWARD && i < call->input_count; i++)
        if (!plan_input_type(v->plans[BACKWARD], i) != !call->inputs[i].dtype)
            return false;
    return true;
}

static bool meets_conditions(const Fit *fit, const Invocation *call, Needs *needs) {
    bool misaligned = false, wide = false;
    for (size_t i = 0; i < call->input_count; i++)
        misaligned |= fit->plan->inputs[i]->aligned && !tensor_is_aligned(&call->inputs[i]);
    for (size_t i = 0; i < fit->plan->n_narrow_extents; i++)
        wide |= size_value(fit->plan->narrow_extents[i], fit->values) > NARROW_LIMIT;
    needs->wide |= wide;
    return !misaligned && !wide;
}

Fit conditions_fit(Arena *arena, Program *program, Host *host, Invocation *call) {
    const Plan *plan = program_plan(program, call->direction);
    if (call->input_count != plan->n_inputs)
        arena_fail(arena, ERROR_INVALID, "the graph takes %zu inputs, not %zu", plan->n_inputs,
                   call->input_count);
    Needs needs = {call->direction, call->inputs};
    Error error;
    Fit unbounded = {0}; /* it is only slower, so it will do if the daemon gives no other */
    bool checked = false;
    for (Variant *v = program->first; v; v = program_next_variant(program, v, &needs, &error)) {
        if (!takes_gradients(v, call) ||
            (v->options->n_bounds && !size_classes_match(v, needs.bounds)))
            continue;
        Fit fit = evaluate(arena, v, call);
        if (!checked) {
            check_types(arena, &fit, host, call);
            check_overlap(arena, fit.plan, call->inputs);
            needs.bounds = size_classes_of(arena, fit.plan, fit.values);
            checked = true;
        }
        if (!meets_conditions(&fit, call, &needs))
            continue;
        if (size_classes_match(v, needs.bounds))
            return fit;
        unbounded = fit;
    }
    if (unbounded.variant && error.code != ERROR_INTERRUPTED)
        return unbounded;
    arena_raise(arena, &error);
}
