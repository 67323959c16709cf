/* The daemon checks each plan that it makes, and libgcd each one that it is sent. */
#include "common/dtype.h"
#include "common/plan.h"
#include "common/size.h"

typedef struct {
    Arena *arena;
    const Artifact *artifact;
    const Plan *plan;
    bool *live; /* by buffer */
} Checker;

static void require(const Checker *c, bool condition, const char *fault) {
    if (!condition)
        arena_fail(c->arena, ERROR_COMPILER, "the plan is faulty: %s", fault);
}

static void check_size(const Checker *c, Size size, size_t entries) {
    require(c, size_is_constant(size) || size_entry(size) < entries, "a size does not exist");
}

static void check_sizes(const Checker *c, const Size *sizes, size_t count) {
    for (size_t i = 0; i < count; i++)
        check_size(c, sizes[i], c->plan->n_exprs);
}

static void check_type(const Checker *c, const Type *type) {
    require(c, type && dtype_is_valid(type->dtype), "a tensor has no type");
    require(c, type->n_sizes <= MAX_RANK && type->n_strides == type->n_sizes, "a rank is wrong");
    check_sizes(c, type->sizes, type->n_sizes);
    check_sizes(c, type->strides, type->n_strides);
    check_sizes(c, &type->offset, 1);
}

static void check_use(const Checker *c, uint32_t buffer) {
    require(c, buffer < c->plan->n_buffers && c->live[buffer], "a buffer is used while it is dead");
}

static void check_birth(const Checker *c, uint32_t buffer) {
    require(c, buffer >= c->plan->n_inputs && buffer < c->plan->n_buffers && !c->live[buffer],
            "a buffer is allocated twice");
    require(c, dtype_is_valid(c->plan->buffers[buffer]->dtype), "a buffer has no dtype");
    check_sizes(c, &c->plan->buffers[buffer]->elements, 1);
    c->live[buffer] = true;
}

static void check_views(const Checker *c, View *const *views, size_t count,
                        void (*check_buffer)(const Checker *, uint32_t)) {
    for (size_t i = 0; i < count; i++) {
        require(c, views[i], "a view is missing");
        check_buffer(c, views[i]->buffer);
        check_type(c, views[i]->type);
    }
}

static void check_launch(const Checker *c, const Gcd__Launch *launch) {
    require(c, launch->kernel < c->artifact->n_kernels, "a kernel does not exist");
    require(c, launch->n_buffers + launch->n_symbols <= MAX_PARAMETERS, "too many parameters");
    check_sizes(c, &launch->blocks, 1);
    for (size_t i = 0; i < launch->n_buffers; i++)
        check_use(c, launch->buffers[i]);
    for (size_t i = 0; i < launch->n_symbols; i++)
        require(c, launch->symbols[i] < c->plan->n_symbols, "a symbol does not exist");
}

static void check_matmul(const Checker *c, const Gcd__Matmul *matmul) {
    View *const views[] = {matmul->a, matmul->b, matmul->out, matmul->bias};
    check_views(c, views, matmul->bias ? 4 : 3, check_use);
    for (int i = 0; i < 3; i++)
        require(c, views[i]->type->n_sizes == 3, "a matrix is not a batch of matrices");
}

static void check_library(const Checker *c, const Gcd__Library *call) {
    check_views(c, call->operands, call->n_operands, check_use);
    check_views(c, call->results, call->n_results, check_birth);
    bool fits =
        call->op == GCD__LIBRARY__OP__CONVOLUTION
            ? call->n_operands == 2 && call->n_integers + 6 == 4 * call->operands[0]->type->n_sizes
            : (call->n_operands == 3 || call->n_operands == 4) && call->n_integers == 1;
    require(c,
            fits && call->n_results == 1 && (unsigned)call->op <= GCD__LIBRARY__OP__ATTENTION_CPU,
            "a library step has the wrong arguments");
}

static void check_step(const Checker *c, const Step *step) {
    switch (step->kind_case) {
    case GCD__STEP__KIND_ALLOCATE: check_birth(c, step->allocate); break;
    case GCD__STEP__KIND_FREE:
        check_use(c, step->free);
        require(c, step->free >= c->plan->n_inputs, "an input is freed");
        c->live[step->free] = false;
        break;
    case GCD__STEP__KIND_LAUNCH: check_launch(c, step->launch); break;
    case GCD__STEP__KIND_MATMUL: check_matmul(c, step->matmul); break;
    case GCD__STEP__KIND_LIBRARY: check_library(c, step->library); break;
    case GCD__STEP__KIND_OPAQUE:
        check_views(c, step->opaque->operands, step->opaque->n_operands, check_use);
        check_views(c, step->opaque->results, step->opaque->n_results, check_birth);
        check_sizes(c, step->opaque->scalars, step->opaque->n_scalars);
        break;
    default: require(c, false, "a step is of an unknown kind");
    }
}

static void check_exprs(const Checker *c) {
    for (size_t i = 0; i < c->plan->n_exprs; i++) {
        const SizeExpr *e = c->plan->exprs[i];
        if (e->op == GCD__SIZE_EXPR__OP__SYMBOL) {
            require(c, (uint64_t)e->a < c->plan->n_symbols, "a symbol does not exist");
        } else if (e->op != GCD__SIZE_EXPR__OP__CONSTANT) {
            check_size(c, e->a, i);
            check_size(c, e->b, i);
        }
    }
    check_sizes(c, c->plan->narrow_extents, c->plan->n_narrow_extents);
}

static void check_outputs(const Checker *c) {
    const Plan *plan = c->plan;
    for (size_t i = 0; i < plan->n_outputs; i++) {
        const Gcd__Output *output = plan->outputs[i];
        if (output->kind == GCD__OUTPUT__KIND__SCALAR)
            check_sizes(c, &output->scalar, 1);
        else
            check_views(c, &output->view, 1, check_use);
    }
    for (size_t i = 0; i < plan->n_outputs; i++)
        if (plan->outputs[i]->kind != GCD__OUTPUT__KIND__SCALAR)
            c->live[plan->outputs[i]->view->buffer] = false;
    for (size_t i = plan->n_inputs; i < plan->n_buffers; i++)
        require(c, !c->live[i], "a buffer is never freed");
}

void plan_validate(Arena *arena, const Artifact *artifact) {
    const Plan *plan = artifact->forward;
    Checker c = {arena, artifact, plan};
    require(&c, plan && plan->n_buffers >= plan->n_inputs, "there is none");
    c.live = NEW_ARRAY(arena, bool, plan->n_buffers);
    check_exprs(&c);
    for (size_t i = 0; i < plan->n_inputs; i++) {
        const Input *input = plan->inputs[i]->input;
        require(&c, input && input->kind_case, "an input has no type");
        c.live[i] = input->kind_case == GCD__INPUT__KIND_TENSOR;
        if (c.live[i])
            check_type(&c, input->tensor);
        else
            check_sizes(&c, &input->scalar, 1);
    }
    for (size_t i = 0; i < plan->n_steps; i++)
        check_step(&c, plan->steps[i]);
    check_outputs(&c);
}
