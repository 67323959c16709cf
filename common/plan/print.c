#include "common/plan/plan.h"

#include "common/dtype.h"
#include "common/size.h"

static void print_views(Text *text, const Plan *plan, View *const *views, size_t count) {
    for (size_t i = 0; i < count; i++) {
        text_separate(text, i);
        text_add(text, "b%u ", views[i]->buffer);
        if (views[i]->type)
            size_print_type(text, plan->exprs, views[i]->type);
        else
            text_put(text, "token");
    }
}

static void print_call(Text *text, const Plan *plan, View *const *operands, size_t n_operands,
                       View *const *results, size_t n_results) {
    text_put(text, "(");
    print_views(text, plan, operands, n_operands);
    text_put(text, n_results ? ") -> " : ")");
    print_views(text, plan, results, n_results);
}

static void print_launch(Text *text, const Artifact *artifact, const Plan *plan,
                         const Gcd__Launch *launch) {
    text_add(text, "kernel    %u %s", launch->kernel, artifact->kernels[launch->kernel]);
    for (size_t k = 0; k < launch->n_parts; k++) {
        const Gcd__Part *part = launch->parts[k];
        text_put(text, launch->capacity ? "\n            <<<" : "<<<");
        size_print(text, plan->exprs, part->blocks);
        text_add(text, ", %u", launch->threads);
        if (launch->shared_bytes)
            text_add(text, ", %u", launch->shared_bytes);
        text_put(text, ">>>(");
        for (size_t i = 0; i < part->n_buffers; i++)
            text_add(text, "%sb%u", i ? ", " : "", part->buffers[i]);
        for (size_t i = 0; i < part->n_integers; i++) {
            text_put(text, ", ");
            size_print(text, plan->exprs, part->integers[i]);
        }
        text_put(text, ")");
    }
}

static void print_step(Text *text, const Artifact *artifact, const Plan *plan, const Step *step) {
    switch (step_kind(step)) {
    case STEP_ALLOCATE: {
        const Gcd__Buffer *buffer = plan->buffers[step->allocate];
        text_add(text, "allocate  b%u %s[", step->allocate, dtype_info((DType)buffer->dtype)->name);
        size_print(text, plan->exprs, buffer->elements);
        text_put(text, "]");
        break;
    }
    case STEP_FREE: text_add(text, "free      b%u", step->free); break;
    case STEP_LAUNCH: print_launch(text, artifact, plan, step->launch); break;
    case STEP_MATMUL: {
        const Gcd__Matmul *matmul = step->matmul;
        text_put(text, "matmul    ");
        print_call(text, plan, (View *[]){matmul->a, matmul->b, matmul->bias}, matmul->bias ? 3 : 2,
                   &matmul->out, 1);
        if (matmul->algorithm)
            text_add(text, "  # algorithm %u", matmul->algorithm);
        break;
    }
    case STEP_CONVOLUTION: {
        const Gcd__Convolution *call = step->convolution;
        text_put(text, call->transposed ? "convolve  transposed" : "convolve  ");
        print_call(text, plan, (View *[]){call->input, call->weight}, 2, &call->out, 1);
        break;
    }
    case STEP_LIBRARY: {
        const Gcd__Library *call = step->library;
        text_add(text, "library   %s%s", plan_library_name(call->op),
                 call->backward ? "_backward" : "");
        print_call(text, plan, call->operands, call->n_operands, call->results, call->n_results);
        break;
    }
    case STEP_OPAQUE: {
        const Gcd__Opaque *call = step->opaque;
        text_add(text, "opaque    %s", call->op);
        print_call(text, plan, call->operands, call->n_operands, call->results, call->n_results);
        text_add(text, "  # %s", call->reason);
        break;
    }
    }
    text_put(text, "\n");
}

static void print_input(Text *text, const Plan *plan, size_t position) {
    const Gcd__Parameter *parameter = plan->inputs[position];
    text_add(text, "input     b%zu ", position);
    if (!parameter->input)
        text_put(text, "token");
    else if (parameter->input->kind_case == GCD__INPUT__KIND_TENSOR)
        size_print_type(text, plan->exprs, parameter->input->tensor);
    else
        size_print(text, plan->exprs, parameter->input->scalar);
    text_add(text, "%s%s\n", parameter->aligned ? " aligned" : "",
             parameter->mutated ? " mutated" : "");
}

static void print_output(Text *text, const Plan *plan, const Output *output, bool saved) {
    static const char *const kinds[] = {
        [GCD__OUTPUT__KIND__INPUT] = "input",
        [GCD__OUTPUT__KIND__VIEW_OF_INPUT] = "a view of input",
        [GCD__OUTPUT__KIND__VIEW_OF_OUTPUT] = "a view of output",
    };
    text_put(text, saved ? "save      " : "output    ");
    if (output->kind == GCD__OUTPUT__KIND__SCALAR)
        size_print(text, plan->exprs, output->scalar);
    else if (output->kind == GCD__OUTPUT__KIND__NONE)
        text_put(text, "none");
    else
        print_views(text, plan, &output->view, 1);
    text_put(text, output->requires_grad ? " requires_grad" : "");
    if (output->fate_case)
        text_add(text, "  # to be copied to input %u", output->copied_to);
    if ((size_t)output->kind < COUNT_OF(kinds) && kinds[output->kind])
        text_add(text, "  # %s %u", kinds[output->kind], output->origin);
    text_put(text, "\n");
}

static void print_plan(Text *text, const Artifact *artifact, const Plan *plan, size_t saved) {
    for (size_t i = 0; i < plan->n_inputs; i++)
        print_input(text, plan, i);
    for (size_t i = 0; i < plan->n_narrow_extents; i++) {
        text_put(text, "require   ");
        size_print(text, plan->exprs, plan->narrow_extents[i]);
        text_add(text, " <= %d\n", NARROW_LIMIT);
    }
    for (size_t i = 0; i < plan->n_steps; i++)
        print_step(text, artifact, plan, plan->steps[i]);
    for (size_t i = 0; i < plan->n_outputs; i++)
        print_output(text, plan, plan->outputs[i], i + saved >= plan->n_outputs);
}

void plan_print(Text *text, const Artifact *artifact) {
    print_plan(text, artifact, artifact->forward, artifact->saved);
    if (artifact->backward) {
        text_put(text, "backward\n");
        print_plan(text, artifact, artifact->backward, 0);
    }
    for (size_t i = 0; i < artifact->n_choices; i++)
        text_add(text, "choice    %s: %s, in %zu ways\n", artifact->choices[i]->key,
                 artifact->choices[i]->subject, artifact->choices[i]->n_alternatives);
    for (size_t i = 0; i < artifact->n_passes; i++)
        text_add(text, "pass      %s: %u applications\n", artifact->passes[i]->name,
                 artifact->passes[i]->applications);
}
