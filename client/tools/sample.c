#include "client/tools/sample.h"

#include <inttypes.h>
#include <stdio.h>

#include "client/lib/host/plain.h"
#include "client/tools/data.h"
#include "client/tools/show.h"
#include "common/plan/plan.h"

typedef struct {
    Arena arena;
    Program *program;
    PlainHost host;
    int64_t size;
    const char *path; /* of the data, or NULL */
    Data data;
    Tensor *incoming;    /* from the data, for each of the graph's outputs */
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

static void *cpu_memory(Sample *s, const Tensor *t) {
    return arena_alloc(&s->arena, (size_t)tensor_span(t), (size_t)dtype_info(t->dtype)->bytes);
}

/* `t` describes `data`, and then a copy on the device. */
static void upload(Sample *s, Tensor *t, const void *data) {
    t->memory = (Memory){0};
    if (!t->dtype)
        return;
    require(s,
            s->host.base.allocate(&s->host.base, t->dtype, tensor_span(t), &t->memory, &s->cause));
    copy(s, t->memory.data, data, t);
}

static void make_input(Sample *s, Tensor *t, uint64_t seed) {
    void *data = cpu_memory(s, t);
    for (int64_t i = 0, span = tensor_span(t); i < span; i++) {
        seed = seed * 6364136223846793005u + 1442695040888963407u; /* Knuth's generator */
        double unit = (double)(seed >> 40) / (1 << 24);
        dtype_write(t->dtype, data, i, dtype_is_float(t->dtype) ? 2 * unit - 1 : unit < 0.5);
    }
    upload(s, t, data);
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

static void read_inputs(Sample *s, Tensor *inputs) {
    const Graph *graph = s->program->source.graph;
    s->data = data_open(&s->arena, s->path);
    for (size_t i = 0; i < graph->n_inputs; i++) {
        inputs[i] = data_next(&s->data);
        upload(s, &inputs[i], inputs[i].memory.data);
    }
    s->incoming = NEW_ARRAY(&s->arena, Tensor, graph->n_outputs);
    for (size_t i = 0; i < graph->n_outputs; i++)
        s->incoming[i] = data_next(&s->data);
}

/* False if there is none. */
static bool take_incoming(Sample *s, Tensor *inputs) {
    bool any = false;
    for (size_t i = 0; i < s->program->source.graph->n_outputs; i++) {
        if (!plan_is_differentiable(program_plan(s->program, FORWARD)->outputs[i]))
            continue;
        *inputs = s->incoming[i];
        any |= inputs->dtype != NO_DTYPE;
        upload(s, inputs++, s->incoming[i].memory.data);
    }
    return any;
}

static void *print_tensor(Sample *s, const Tensor *t) {
    void *data = cpu_memory(s, t);
    copy(s, data, tensor_data(t), t);
    show_values(&s->arena, t, data);
    return data;
}

/* Below it comes what the data expects, if that goes on. */
static void print_result(Sample *s, const Tensor *t) {
    const void *data = t->dtype ? print_tensor(s, t) : NULL;
    Tensor expected = s->data.at == s->data.end ? (Tensor){0} : data_next(&s->data);
    if (data && expected.dtype)
        show_difference(&s->arena, t, data, &expected);
}

/* NULL for a backward to which the data gives no gradient. */
static const Invocation *run_plan(Sample *s, Direction direction) {
    const Plan *plan = program_plan(s->program, direction);
    size_t saved = direction == BACKWARD ? program_saved(s->program) : 0;
    Invocation *call = &s->calls[direction];
    *call = (Invocation){direction, NEW_ARRAY(&s->arena, Tensor, plan->n_inputs), plan->n_inputs,
                         NEW_ARRAY(&s->arena, Tensor, plan->n_outputs)};
    if (direction == BACKWARD)
        program_take_saved(s->program, &s->calls[FORWARD], call->inputs);
    if (!s->path)
        make_inputs(s, plan, call->inputs, saved);
    else if (direction == FORWARD)
        read_inputs(s, call->inputs);
    else if (!take_incoming(s, call->inputs + saved))
        return NULL;
    require(s, program_run(s->program, &s->host.base, call, &s->cause));
    return call;
}

static void run(void *context) {
    Sample *s = context;
    const Graph *graph = s->program->source.graph;
    const Invocation *call = run_plan(s, FORWARD);
    for (size_t i = 0; i < graph->n_outputs; i++) {
        printf("output %zu: ", i);
        if (!call->outputs[i].dtype)
            printf("%" PRId64 "\n", call->outputs[i].sizes[0]);
        print_result(s, &call->outputs[i]);
    }
    for (size_t i = 0; i < graph->n_inputs; i++) {
        if (call->plan->inputs[i]->mutated) {
            printf("input %zu: ", i);
            print_tensor(s, &call->inputs[i]);
        }
    }
    if (!program_plan(s->program, BACKWARD) || !(call = run_plan(s, BACKWARD)))
        return;
    const Tensor *gradient = call->outputs;
    for (size_t i = 0; i < graph->n_inputs; i++) {
        if (graph->inputs[i]->role != GCD__INPUT__ROLE__REQUIRES_GRAD)
            continue;
        printf("gradient of input %zu: %s", i, gradient->dtype ? "" : "none\n");
        print_result(s, gradient++);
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

bool sample_run(Program *program, int64_t size, const char *data, Error *error) {
    Device *device = program->device;
    Sample s = {{0}, program, host_plain(device, NULL), size, data};
    if (!device->methods->enter(device, error))
        return false;
    bool done = arena_try(&s.arena, run, &s, error);
    release_all(&s, &s.calls[FORWARD]);
    release_all(&s, &s.calls[BACKWARD]);
    device->methods->leave(device);
    arena_free(&s.arena);
    return done;
}
