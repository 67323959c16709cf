#include "client/tools/sample.h"

#include <inttypes.h>
#include <stdio.h>

enum { SHOWN = 8 };

typedef struct {
    Arena arena;
    Program *program;
    PlainHost host;
    int64_t size;
    Invocation calls[2]; /* by direction */
    Error cause;
} Sample;

static void require(Sample *s, bool done) {
    if (!done)
        arena_raise(&s->arena, &s->cause);
}

static void copy(Sample *s, void *to, const void *from, const Tensor *t) {
    Device *device = s->program->device;
    require(s, device->methods->copy(device, to, from, tensor_bytes(t), &s->cause));
}

static void *host_memory(Sample *s, const Tensor *t) {
    return arena_alloc(&s->arena, (size_t)tensor_span(t), (size_t)dtype_info(t->dtype)->bytes);
}

static void make_input(Sample *s, Tensor *t, uint64_t seed) {
    void *data = host_memory(s, t);
    for (int64_t i = 0, span = tensor_span(t); i < span; i++) {
        seed = seed * 6364136223846793005u + 1442695040888963407u; /* Knuth's generator */
        double unit = (double)(seed >> 40) / (1 << 24);
        dtype_write(t->dtype, data, i, dtype_is_float(t->dtype) ? 2 * unit - 1 : unit < 0.5);
    }
    require(s,
            s->host.base.allocate(&s->host.base, t->dtype, tensor_span(t), &t->memory, &s->cause));
    copy(s, t->memory.data, data, t);
}

/* Makes up the plan's inputs from number `first` on. */
static void make_inputs(Sample *s, const Plan *plan, Tensor *inputs, size_t first) {
    int64_t *symbols = NEW_ARRAY(&s->arena, int64_t, plan->n_symbols);
    int64_t *values = NEW_ARRAY(&s->arena, int64_t, plan->n_exprs);
    for (size_t i = 0; i < plan->n_symbols; i++) {
        const Symbol *symbol = plan->symbols[i];
        symbols[i] = s->size < symbol->min   ? symbol->min
                     : s->size > symbol->max ? symbol->max
                                             : s->size;
    }
    if (!size_evaluate(plan->exprs, plan->n_exprs, symbols, values))
        arena_fail(&s->arena, ERROR_INVALID, "the sizes overflow 64 bits");
    for (size_t i = first; i < plan->n_inputs; i++) {
        const Input *input = plan->inputs[i]->input;
        Tensor *t = &inputs[i];
        if (input->kind_case == GCD__INPUT__KIND_SCALAR) {
            t->sizes[0] = size_value(input->scalar, values);
            continue;
        }
        tensor_of_type(t, input->tensor, values);
        for (int d = 0; d < t->rank; d++)
            if (t->sizes[d] < 0 || t->strides[d] < 0)
                arena_fail(&s->arena, ERROR_INVALID, "input %zu would be %s", i,
                           tensor_text(&s->arena, t));
        make_input(s, t, (i - first + 1) * 0x9e3779b97f4a7c15u);
    }
}

static void print_tensor(Sample *s, const Tensor *t) {
    void *data = host_memory(s, t);
    copy(s, data, tensor_data(t), t);
    int64_t count = tensor_span(t) > 0;
    for (int d = 0; d < t->rank; d++)
        count *= t->sizes[d];
    double sum = 0;
    printf("%s =", tensor_text(&s->arena, t));
    for (int64_t i = 0; i < count; i++) {
        int64_t offset = 0, rest = i;
        for (int d = t->rank - 1; d >= 0; rest /= t->sizes[d--])
            offset += rest % t->sizes[d] * t->strides[d];
        double value = dtype_read(t->dtype, data, offset);
        sum += value;
        if (i < SHOWN)
            printf(" %.6g", value);
    }
    printf("%s (sum %.9g)\n", count > SHOWN ? " ..." : "", sum);
}

static const Invocation *run_plan(Sample *s, Direction direction) {
    const Plan *plan = program_plan(s->program, direction);
    Invocation *call = &s->calls[direction];
    *call = (Invocation){direction, NEW_ARRAY(&s->arena, Tensor, plan->n_inputs), plan->n_inputs,
                         NEW_ARRAY(&s->arena, Tensor, plan->n_outputs)};
    if (direction == BACKWARD)
        program_take_saved(s->program, &s->calls[FORWARD], call->inputs);
    make_inputs(s, plan, call->inputs, direction == BACKWARD ? program_saved(s->program) : 0);
    require(s, program_run(s->program, &s->host.base, call, &s->cause));
    return call;
}

static void run(void *context) {
    Sample *s = context;
    const Graph *graph = s->program->source.graph;
    const Invocation *call = run_plan(s, FORWARD);
    for (size_t i = 0; i < graph->n_outputs; i++) {
        printf("output %zu: ", i);
        if (call->outputs[i].dtype)
            print_tensor(s, &call->outputs[i]);
        else
            printf("%" PRId64 "\n", call->outputs[i].sizes[0]);
    }
    for (size_t i = 0; i < graph->n_inputs; i++) {
        if (call->plan->inputs[i]->mutated) {
            printf("input %zu: ", i);
            print_tensor(s, &call->inputs[i]);
        }
    }
    if (!program_plan(s->program, BACKWARD))
        return;
    const Tensor *gradient = run_plan(s, BACKWARD)->outputs;
    for (size_t i = 0; i < graph->n_inputs; i++) {
        if (graph->inputs[i]->role != GCD__INPUT__ROLE__REQUIRES_GRAD)
            continue;
        printf("gradient of input %zu: %s", i, gradient->dtype ? "" : "none\n");
        if (gradient->dtype)
            print_tensor(s, gradient);
        gradient++;
    }
}

static void release_all(Sample *s, const Invocation *call) {
    for (size_t i = 0; i < call->input_count; i++)
        if (call->inputs[i].memory.handle)
            s->host.base.release(&s->host.base, call->inputs[i].memory);
    for (size_t i = 0; call->plan && i < call->plan->n_outputs; i++)
        if (call->outputs[i].memory.handle &&
            call->plan->outputs[i]->kind == GCD__OUTPUT__KIND__FRESH)
            s->host.base.release(&s->host.base, call->outputs[i].memory);
}

bool sample_run(Program *program, int64_t size, Error *error) {
    Device *device = program->device;
    Sample s = {{0}, program, host_plain(device, NULL), size};
    if (!device->methods->enter(device, error))
        return false;
    bool done = arena_try(&s.arena, run, &s, error);
    release_all(&s, &s.calls[FORWARD]);
    release_all(&s, &s.calls[BACKWARD]);
    device->methods->leave(device);
    arena_free(&s.arena);
    return done;
}
