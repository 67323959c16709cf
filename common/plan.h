/* Plans: as people read them, and the rules that make one safe to walk. */
#pragma once

#include "common/text.h"
#include "common/wire.h"

void plan_print(Text *text, const Artifact *artifact);
const char *plan_library_name(Gcd__Library__Op op);

/* How many tokens an attention op hands to its backward. */
static inline size_t plan_token_count(Gcd__Library__Op op) {
    return op == GCD__LIBRARY__OP__ATTENTION_CPU ? 1 : 3;
}

static inline bool plan_is_differentiable(const Output *output) {
    return output->requires_grad && output->kind == GCD__OUTPUT__KIND__FRESH;
}

/* NULL for a scalar or a token. */
static inline const Type *plan_input_type(const Plan *plan, size_t position) {
    const Input *input = plan->inputs[position]->input;
    return input && input->kind_case == GCD__INPUT__KIND_TENSOR ? input->tensor : NULL;
}

/* Fails the arena unless every reference is in range, and every buffer is filled before it is used
 * and released exactly once. */
void plan_validate(Arena *arena, const Artifact *artifact);
