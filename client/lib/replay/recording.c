#include "client/lib/replay/recording.h"

#include <stdlib.h>

/* A second walk, on the side stream. It borrows every buffer but the library's results. */
typedef struct {
    Walk walk;
    const Stretch *stretch;
    const Ground *ground;
} Capture;

bool recording_can_stage(const Port *port, const void *address) {
    return port->stage && (uintptr_t)address % ALIGNMENT == 0;
}

static void copy(Walk *w, void *to, const void *from, size_t bytes) {
    walk_require(w, !bytes || w->device->methods->queue_copy(w->device, to, from, bytes, w->stream,
                                                             &w->cause));
}

static void *take_scratch(Scratch *scratch, size_t bytes, Error *error) {
    const Ground *ground = ((Capture *)scratch)->ground;
    if (bytes <= ground->scratch_bytes)
        return ground->workspace->data + ground->local_bytes;
    error_set(error, ERROR_MEMORY, "a product needs more scratch memory than it did before");
    return NULL;
}

/* The library allocates its results in the pool. One that is a port must be copied out of there. */
static void capture_library(Walk *w, const Step *step) {
    const Gcd__Library *op = step->library;
    Memory *ports = NEW_ARRAY(w->arena, Memory, op->n_results);
    for (size_t i = 0; i < op->n_results; i++)
        ports[i] = w->buffers[op->results[i]->buffer];
    walk_step(w, step);
    for (size_t i = 0; i < op->n_results; i++) {
        Tensor result;
        walk_resolve(w, op->results[i], &result);
        if (!ports[i].data)
            continue;
        copy(w, ports[i].data, result.memory.data, tensor_bytes(&result));
        walk_release(w, &w->buffers[op->results[i]->buffer]);
        w->buffers[op->results[i]->buffer] = ports[i];
    }
}

static void capture_steps(void *context) {
    Capture *c = context;
    Walk *w = &c->walk;
    for (size_t i = c->stretch->first; i < c->stretch->end; i++) {
        const Step *step = w->fit.plan->steps[i];
        if (step->kind_case == GCD__STEP__KIND_FREE)
            walk_release(w, &w->buffers[step->free]);
        else if (step->kind_case == GCD__STEP__KIND_LIBRARY)
            capture_library(w, step);
        else if (step->kind_case != GCD__STEP__KIND_ALLOCATE)
            walk_step(w, step);
    }
}

static void *capture(Capture *c, Error *error) {
    Walk *w = &c->walk;
    Error later;
    if (!w->device->methods->begin_capture(w->device, error))
        return NULL;
    bool done = arena_try(w->arena, capture_steps, c, error);
    void *graph = w->device->methods->end_capture(w->device, done ? error : &later);
    for (size_t i = 0; i < w->fit.plan->n_buffers; i++)
        walk_release(w, &w->buffers[i]);
    if (graph && !done)
        w->device->methods->forget(w->device, graph);
    return done ? graph : NULL;
}

static void *capture_in_host(Capture *c, Ground *ground, Error *error) {
    Workspace *workspace = ground->workspace;
    if (workspace->enter && !workspace->enter(workspace, c->walk.stream)) {
        error_set(error, ERROR_DEVICE, "PyTorch cannot make a pool of memory");
        return NULL;
    }
    void *graph = capture(c, error);
    ground->pool_bytes += workspace->leave ? workspace->leave(workspace) : 0;
    return graph;
}

Recording *recording_make(const Walk *w, const Stretch *s, Ground *ground, Error *error) {
    Recording *made = calloc(1, sizeof *made + s->ports.count * sizeof(void *));
    Memory *buffers = calloc(w->fit.plan->n_buffers, sizeof *buffers);
    Capture c = {{{take_scratch},
                  w->arena,
                  w->device,
                  w->host,
                  w->device->side_stream,
                  w->call,
                  w->fit,
                  buffers},
                 s,
                 ground};
    if (made && buffers) {
        for (size_t i = 0; i < s->ports.count; i++) {
            const Port *port = &s->ports.at[i];
            void *own = w->buffers[port->buffer].data;
            buffers[port->buffer].data = made->addresses[i] =
                recording_can_stage(port, own) ? port->stage : own;
        }
        for (size_t i = 0; i < s->locals.count; i++) {
            const Local *local = &s->locals.at[i];
            char *home =
                local->home == IN_WORKSPACE ? ground->workspace->data : buffers[local->home].data;
            buffers[local->buffer].data = home ? home + local->offset : NULL;
        }
        made->graph = capture_in_host(&c, ground, error);
    } else {
        error_set(error, ERROR_MEMORY, "out of memory");
    }
    free(buffers);
    if (made && made->graph)
        return made;
    free(made);
    return NULL;
}

void recording_free(Device *device, Recording *recording) {
    device->methods->forget(device, recording->graph);
    free(recording);
}

bool recording_differs(const Recording *recording, const Walk *w, const Stretch *s, size_t port) {
    const Port *p = &s->ports.at[port];
    const void *baked = recording->addresses[port], *own = w->buffers[p->buffer].data;
    return baked != own && p->bytes && !(baked == p->stage && recording_can_stage(p, own));
}

static void copy_staged(const Recording *recording, Walk *w, const Stretch *s, bool results) {
    for (size_t i = 0; i < s->ports.count; i++) {
        const Port *p = &s->ports.at[i];
        void *own = w->buffers[p->buffer].data;
        if (p->is_result == results && recording->addresses[i] != own)
            copy(w, results ? own : p->stage, results ? p->stage : own, p->bytes);
    }
}

void recording_replay(const Recording *recording, Walk *w, const Stretch *s) {
    w->call->began = true;
    copy_staged(recording, w, s, false);
    walk_require(w, w->device->methods->replay(w->device, recording->graph, w->stream, &w->cause));
    copy_staged(recording, w, s, true);
    for (size_t i = 0; i < s->dying.count; i++)
        walk_free(w, s->dying.at[i]);
}
