/* One run of a plan. Buffers are the only things held, and whatever happens they are all released
 * or handed to the caller. */
#include "client/lib/replay/replayer.h"
#include "client/lib/walk.h"

typedef struct {
    Walk walk;
    Program *program;
    Lane *lane;
} Run;

static void run(void *context) {
    Run *r = context;
    Walk *w = &r->walk;
    w->fit = conditions_fit(w->arena, r->program, w->host, w->call);
    const Plan *plan = w->call->plan = w->fit.plan;
    w->buffers = NEW_ARRAY(w->arena, Memory, plan->n_buffers);
    for (size_t i = 0; i < w->call->input_count; i++)
        w->buffers[i] = w->call->inputs[i].memory;
    r->lane = replayer_enter(w);
    for (size_t i = 0; i < plan->n_steps;) {
        size_t next = r->lane ? replayer_run(r->lane, w, i) : i;
        if (next == i)
            walk_step(w, plan->steps[next++]);
        i = next;
    }
}

static void describe_outputs(const Walk *w, Tensor *outputs) {
    for (size_t i = 0; i < w->fit.plan->n_outputs; i++) {
        const Gcd__Output *output = w->fit.plan->outputs[i];
        if (output->kind == GCD__OUTPUT__KIND__SCALAR)
            outputs[i] = (Tensor){.sizes = {size_value(output->scalar, w->fit.values)}};
        else if (output->kind == GCD__OUTPUT__KIND__NONE)
            outputs[i] = (Tensor){0};
        else
            walk_resolve(w, output->view, &outputs[i]);
    }
}

static void abandon(Walk *w, const Graph *graph, Error *error) {
    walk_release(w, &w->scratch_memory);
    for (size_t i = w->call->input_count; w->buffers && i < w->fit.plan->n_buffers; i++)
        walk_release(w, &w->buffers[i]);
    if (w->step && w->step->call < graph->n_calls) {
        error_wrap(error, "node %u (%s)", w->step->call, graph->calls[w->step->call]->op);
        error->call = (int)w->step->call;
    }
}

bool program_run(Program *program, Host *host, Invocation *call, Error *error) {
    Device *device = program->device;
    Arena arena = {0};
    Run r = {{{walk_allocate_scratch}, &arena, device, host, host->stream, call}, program};
    if (!device->methods->enter(device, error))
        return false;
    bool done = arena_try(&arena, run, &r, error);
    if (done)
        describe_outputs(&r.walk, call->outputs);
    else
        abandon(&r.walk, program->source.graph, error);
    if (r.lane)
        replayer_leave(r.lane, &r.walk, done);
    device->methods->leave(device);
    call->began |= r.walk.step != NULL;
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
