/* Plans: what their steps are, how people read them, and the rules that make one safe to execute.
 */
#pragma once

#include "common/text.h"
#include "common/wire.h"

/* Steps */

/* Protobuf's own enum has members that are no step. Switch on this one, with no `default`: the
 * compiler then names every place that a new kind must be added to. */
typedef enum {
    STEP_ALLOCATE = GCD__STEP__KIND_ALLOCATE,
    STEP_FREE = GCD__STEP__KIND_FREE,
    STEP_LAUNCH = GCD__STEP__KIND_LAUNCH,
    STEP_MATMUL = GCD__STEP__KIND_MATMUL,
    STEP_CONVOLUTION = GCD__STEP__KIND_CONVOLUTION,
    STEP_LIBRARY = GCD__STEP__KIND_LIBRARY,
    STEP_OPAQUE = GCD__STEP__KIND_OPAQUE,
} StepKind;

static inline StepKind step_kind(const Step *step) {
    return (StepKind)step->kind_case;
}

/* Whether it is an opaque step that a CUDA graph can hold. */
bool step_is_triton(const Step *step);

typedef enum {
    ACCESS_ALLOCATE,
    ACCESS_USE,    /* reads or writes it */
    ACCESS_RESULT, /* has the host allocate and fill it */
    ACCESS_FREE,
} AccessKind;

/* What a step does with one buffer. */
typedef struct {
    uint32_t buffer;
    AccessKind kind;
    const View *view; /* NULL if the step names only the buffer */
} BufferAccess;

/* What it uses comes before what the host makes. A buffer that the step names twice is visited
 * twice. */
void step_visit_buffers(const Step *step, void (*visit)(void *context, BufferAccess access),
                        void *context);

/* Library ops */

const char *plan_library_name(Gcd__Library__Op op);
bool plan_is_attention(Gcd__Library__Op op);
/* How many tokens the op hands to its backward. */
size_t plan_token_count(Gcd__Library__Op op);
/* Whether this call draws random numbers from the host's generator, so that to repeat it or to
 * replay it would give another result. */
bool plan_library_draws(const Gcd__Library *call);

/* choices.c */

/* The first must be beaten by more than times vary. */
uint32_t plan_fastest(const double *seconds, size_t count);
void plan_print_times(Text *text, const Gcd__Ballot *ballot, uint32_t winner);

/* Whole plans */

void plan_print(Text *text, const Artifact *artifact);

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
