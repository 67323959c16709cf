/* The daemon checks each plan that it makes, and libgcd each one that it is sent. */
#include "common/dtype.h"
#include "common/plan/plan.h"
#include "common/size.h"

typedef struct {
    Arena *arena;
    const Artifact *artifact;
    const Plan *plan;
    bool *live; /* by buffer */
} Checker;

#define REQUIRE(c, condition, fault)                                                               \
    ((condition) ? (void)0 : arena_fail((c)->arena, ERROR_COMPILER, "the plan is faulty: " fault))

static void check_size(const Checker *c, Size size, size_t entries) {
    REQUIRE(c, size_is_constant(size) || size_entry(size) < entries, "a size does not exist");
}

static void check_sizes(const Checker *c, const Size *sizes, size_t count) {
    for (size_t i = 0; i < count; i++)
        check_size(c, sizes[i], c->plan->n_exprs);
}

static void check_type(const Checker *c, const Type *type) {
    REQUIRE(c, type && dtype_is_valid(type->dtype), "a tensor has no type");
    REQUIRE(c, type->n_sizes <= MAX_RANK && type->n_strides == type->n_sizes, "a rank is wrong");
    check_sizes(c, type->sizes, type->n_sizes);
    check_sizes(c, type->strides, type->n_strides);
    check_sizes(c, &type->offset, 1);
}

static void check_use(const Checker *c, uint32_t buffer) {
    REQUIRE(c, buffer < c->plan->n_buffers && c->live[buffer], "a buffer is used while it is dead");
}

static void check_birth(const Checker *c, uint32_t buffer) {
    REQUIRE(c, buffer >= c->plan->n_inputs && buffer < c->plan->n_buffers && !c->live[buffer],
            "a buffer is allocated twice");
    check_sizes(c, &c->plan->buffers[buffer]->elements, 1);
    c->live[buffer] = true;
}

static void check_access(void *context, BufferAccess access) {
    const Checker *c = context;
    switch (access.kind) {
    case ACCESS_ALLOCATE:
        check_birth(c, access.buffer);
        REQUIRE(c, dtype_is_valid(c->plan->buffers[access.buffer]->dtype), "a buffer has no dtype");
        break;
    case ACCESS_USE: check_use(c, access.buffer); break;
    case ACCESS_RESULT: check_birth(c, access.buffer); break;
    case ACCESS_FREE:
        check_use(c, access.buffer);
        REQUIRE(c, access.buffer >= c->plan->n_inputs || c->plan == c->artifact->backward,
                "an input is freed");
        c->live[access.buffer] = false;
        break;
    }
    if (access.view && access.view->type)
        check_type(c, access.view->type);
}

static void check_launch(const Checker *c, const Gcd__Launch *launch) {
    REQUIRE(c, launch->kernel < c->artifact->n_kernels, "a kernel does not exist");
    REQUIRE(c, launch->n_parts && launch->n_parts <= (launch->capacity ? launch->capacity : 1),
            "a launch has too many parts, or none");
    size_t words = launch->parts[0]->n_buffers + launch->parts[0]->n_integers;
    REQUIRE(c, words <= MAX_PARAMETERS && (1 + words) * launch->capacity <= MAX_TABLE_WORDS,
            "too many parameters");
    REQUIRE(c, launch->n_tensor_maps <= (launch->capacity ? 0 : MAX_TENSOR_MAPS),
            "too many tensor maps");
    for (size_t i = 0; i < launch->n_tensor_maps; i++) {
        const View *view = launch->tensor_maps[i]->tensor;
        REQUIRE(c, view && view->type && view->type->n_sizes == 4,
                "a tensor map has the wrong rank");
    }
    for (size_t k = 0; k < launch->n_parts; k++) {
        const Gcd__Part *part = launch->parts[k];
        REQUIRE(c, part->n_buffers + part->n_integers == words, "the parts of a launch differ");
        check_sizes(c, &part->blocks, 1);
        check_sizes(c, part->integers, part->n_integers);
    }
}

static void check_matmul(const Checker *c, const Gcd__Matmul *matmul) {
    View *const views[] = {matmul->a, matmul->b, matmul->out};
    for (size_t i = 0; i < COUNT_OF(views); i++) {
        REQUIRE(c, views[i], "a view is missing");
        REQUIRE(c, views[i]->type && views[i]->type->n_sizes == 3,
                "a matrix is not a batch of matrices");
    }
    REQUIRE(c, !matmul->f16_accumulation || (DType)matmul->out->type->dtype == F16,
            "only a product of f16 can accumulate in f16");
}

static void check_convolution(const Checker *c, const Gcd__Convolution *v) {
    View *const views[] = {v->input, v->weight, v->out};
    size_t rank = v->n_stride;
    bool fits =
        rank >= 2 && rank <= 3 && v->n_padding == rank && v->n_dilation == rank && v->groups;
    for (size_t i = 0; i < COUNT_OF(views); i++)
        fits = fits && views[i] && views[i]->type && views[i]->type->n_sizes == 2 + rank;
    REQUIRE(c, fits, "a convolution has the wrong arguments");
}

static bool has_right_arguments(const Gcd__Library *call) {
    if (call->op == GCD__LIBRARY__OP__CONVOLUTION)
        return call->n_operands == 2u + call->backward && call->operands[0]->type &&
               call->n_integers + 6 == 4 * call->operands[0]->type->n_sizes && call->wanted < 4;
    if (call->op == GCD__LIBRARY__OP__SCALED_PRODUCT)
        return call->n_operands - 4 <= 1 && call->n_integers == 1 && call->wanted == 1 &&
               call->n_results && call->results[0]->type && !call->backward;
    size_t least = call->backward ? 5 + plan_token_count(call->op) : 3;
    return (unsigned)call->op <= GCD__LIBRARY__OP__ATTENTION_CPU && call->n_operands - least <= 1 &&
           call->n_integers == 1 && call->n_reals && call->wanted < 16;
}

static void check_library(const Checker *c, const Gcd__Library *call) {
    REQUIRE(
        c, has_right_arguments(call) && call->n_results == (size_t)__builtin_popcount(call->wanted),
        "a library step has the wrong arguments");
}

/* All but its buffers. */
static void check_arguments(const Checker *c, const Step *step) {
    switch (step_kind(step)) {
    case STEP_ALLOCATE:
    case STEP_FREE: return;
    case STEP_LAUNCH: check_launch(c, step->launch); return;
    case STEP_MATMUL: check_matmul(c, step->matmul); return;
    case STEP_CONVOLUTION: check_convolution(c, step->convolution); return;
    case STEP_LIBRARY: check_library(c, step->library); return;
    case STEP_OPAQUE: check_sizes(c, step->opaque->scalars, step->opaque->n_scalars); return;
    }
    REQUIRE(c, false, "a step is of an unknown kind");
}

static void check_exprs(const Checker *c) {
    for (size_t i = 0; i < c->plan->n_exprs; i++) {
        const SizeExpr *e = c->plan->exprs[i];
        REQUIRE(c, (unsigned)e->op <= GCD__SIZE_EXPR__OP__MAX, "a size has an unknown operator");
        if (e->op == GCD__SIZE_EXPR__OP__SYMBOL) {
            REQUIRE(c, (uint64_t)e->a < c->plan->n_symbols, "a symbol does not exist");
        } else if (e->op != GCD__SIZE_EXPR__OP__CONSTANT) {
            check_size(c, e->a, i);
            check_size(c, e->b, i);
        }
    }
    check_sizes(c, c->plan->narrow_extents, c->plan->n_narrow_extents);
    check_sizes(c, c->plan->few_extents, c->plan->n_few_extents);
}

static void check_output_view(const Checker *c, const View *view) {
    REQUIRE(c, view, "a view is missing");
    check_use(c, view->buffer);
    if (view->type)
        check_type(c, view->type);
}

static void check_outputs(const Checker *c) {
    const Plan *plan = c->plan;
    for (size_t i = 0; i < plan->n_outputs; i++) {
        const Output *output = plan->outputs[i];
        if (output->kind == GCD__OUTPUT__KIND__SCALAR)
            check_sizes(c, &output->scalar, 1);
        else if (output->kind != GCD__OUTPUT__KIND__NONE)
            check_output_view(c, output->view);
        REQUIRE(c,
                output->origin < (output->kind == GCD__OUTPUT__KIND__VIEW_OF_OUTPUT
                                      ? plan->n_outputs
                                      : plan->n_inputs + 1),
                "an output lies in something that does not exist");
    }
    for (size_t i = 0; i < plan->n_outputs; i++)
        if (plan->outputs[i]->kind == GCD__OUTPUT__KIND__FRESH)
            c->live[plan->outputs[i]->view->buffer] = false;
    for (size_t i = plan->n_inputs; i < plan->n_buffers; i++)
        REQUIRE(c, !c->live[i], "a buffer is never freed");
}

static void check_plan(Arena *arena, const Artifact *artifact, const Plan *plan) {
    Checker c = {arena, artifact, plan};
    REQUIRE(&c, plan && plan->n_buffers >= plan->n_inputs, "there is none");
    c.live = NEW_ARRAY(arena, bool, plan->n_buffers);
    check_exprs(&c);
    for (size_t i = 0; i < plan->n_inputs; i++) {
        const Input *input = plan->inputs[i]->input;
        c.live[i] = !input || input->kind_case == GCD__INPUT__KIND_TENSOR;
        if (input && c.live[i])
            check_type(&c, input->tensor);
        else if (input)
            check_sizes(&c, &input->scalar, 1);
    }
    for (size_t i = 0; i < plan->n_steps; i++) {
        check_arguments(&c, plan->steps[i]);
        step_visit_buffers(plan->steps[i], check_access, &c);
    }
    check_outputs(&c);
}

static void check_choice(const Checker *c, const Artifact *artifact, const Gcd__Choice *choice) {
    const Plan *trial = choice->trial;
    check_plan(c->arena, artifact, trial);
    size_t steps = 2 * trial->n_buffers;
    for (size_t i = 0; i < choice->n_alternatives; i++)
        steps += choice->alternatives[i]->steps;
    bool fits = steps == trial->n_steps && choice->n_alternatives && trial->n_buffers &&
                !trial->n_inputs && !trial->n_exprs;
    for (size_t i = trial->n_buffers; fits && i < steps - trial->n_buffers; i++)
        fits =
            step_kind(trial->steps[i]) == STEP_LAUNCH || step_kind(trial->steps[i]) == STEP_MATMUL;
    REQUIRE(c, fits, "a trial does not fit its choice");
}

void plan_validate(Arena *arena, const Artifact *artifact) {
    const Plan *forward = artifact->forward, *backward = artifact->backward;
    check_plan(arena, artifact, forward);
    if (backward)
        check_plan(arena, artifact, backward);
    size_t handed = artifact->saved;
    for (size_t i = 0; i < forward->n_outputs; i++)
        handed += plan_is_differentiable(forward->outputs[i]);
    Checker c = {arena};
    REQUIRE(&c,
            artifact->saved <= forward->n_outputs && handed == (backward ? backward->n_inputs : 0),
            "backward does not take what forward gives");
    for (size_t i = 0; i < artifact->n_choices; i++)
        check_choice(&c, artifact, artifact->choices[i]);
    for (size_t i = 0; i < artifact->n_sites; i++)
        REQUIRE(&c, artifact->sites[i] < artifact->n_choices, "a choice does not exist");
}
