/* One run of a plan. Buffers are the only things held, and whatever happens they are all released
 * or handed to the caller. */
#include "client/lib/run/executor.h"
#include "client/lib/run/replay/replayer.h"

typedef struct {
    Executor executor;
    Program *program;
    Bucket *bucket;
} Run;

static void run(void *context) {
    Run *r = context;
    Executor *e = &r->executor;
    e->fit = conditions_fit(e->arena, r->program, e->host, e->call);
    const Plan *plan = e->call->plan = e->fit.plan;
    e->buffers = NEW_ARRAY(e->arena, Memory, plan->n_buffers);
    for (size_t i = 0; i < e->call->input_count; i++)
        e->buffers[i] = e->call->inputs[i].memory;
    const Variant *v = e->fit.variant;
    executor_require(
        e, e->device->methods->lend(e->device, v->kernels, v->loaded, e->stream, &e->cause));
    r->bucket = replayer_enter(e);
    for (size_t i = 0; i < plan->n_steps;) {
        size_t next = r->bucket ? bucket_run(r->bucket, e, i) : i;
        if (next == i) {
            executor_step(e, plan->steps[next++]);
            if (r->bucket)
                bucket_note_step(r->bucket, e);
        }
        i = next;
    }
}

static void describe_outputs(const Executor *e, Tensor *outputs) {
    for (size_t i = 0; i < e->fit.plan->n_outputs; i++) {
        const Gcd__Output *output = e->fit.plan->outputs[i];
        if (output->kind == GCD__OUTPUT__KIND__SCALAR)
            outputs[i] = (Tensor){.sizes = {size_value(output->scalar, e->fit.values)}};
        else if (output->kind == GCD__OUTPUT__KIND__NONE)
            outputs[i] = (Tensor){0};
        else
            executor_resolve(e, output->view, &outputs[i]);
    }
}

static void abandon(Executor *e, const Graph *graph, Error *error) {
    executor_release(e, &e->scratch_memory);
    for (size_t i = e->call->input_count; e->buffers && i < e->fit.plan->n_buffers; i++)
        executor_release(e, &e->buffers[i]);
    if (e->step && e->step->call < graph->n_calls) {
        error_wrap(error, "node %u (%s)", e->step->call, graph->calls[e->step->call]->op);
        error->call = (int)e->step->call;
    }
}

bool program_run(Program *program, Host *host, Invocation *call, Error *error) {
    Device *device = program->device;
    Arena arena = {0};
    Run r = {{{executor_allocate_scratch}, &arena, device, host, host->stream, call}, program};
    if (!device->methods->enter(device, error))
        return false;
    bool done = arena_try(&arena, run, &r, error);
    if (done)
        describe_outputs(&r.executor, call->outputs);
    else
        abandon(&r.executor, program->source.graph, error);
    if (r.bucket)
        replayer_leave(r.bucket, &r.executor, done);
    if (!r.executor.has_left)
        device->methods->leave(device);
    call->began |= r.executor.step != NULL;
    arena_free(&arena);
    return done;
}

void program_take_saved(const Program *program, const Invocation *forward, Tensor *inputs) {
    size_t saved = program_saved(program), first = forward->plan->n_outputs - saved;
    for (size_t i = 0; i < saved; i++) {
        inputs[i] = forward->outputs[first + i];
        if (forward->plan->outputs[first + i]->kind != GCD__OUTPUT__KIND__FRESH)
            inputs[i].memory.handle = NULL;
        forward->outputs[first + i].memory.handle = NULL;
    }
}
