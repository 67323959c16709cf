#include "client/lib/run/replay/recording.h"

#include <stdlib.h>

#include "client/lib/run/replay/tokens.h"

/* A second executor, on the side stream. It borrows every buffer but the library's results. */
typedef struct {
    Executor executor;
    const Segment *segment;
    const Backing *backing;
} Capture;

bool recording_can_stage(const Port *port, const void *address) {
    return port->stage && (uintptr_t)address % ALIGNMENT == 0;
}

static void copy(Executor *e, void *to, const void *from, size_t bytes) {
    executor_require(e, !bytes || e->device->methods->queue_copy(e->device, to, from, bytes,
                                                                 e->stream, &e->cause));
}

static void *take_scratch(Scratch *scratch, size_t bytes, Error *error) {
    const Backing *backing = ((Capture *)scratch)->backing;
    if (bytes <= backing->scratch_bytes)
        return backing->workspace->data + backing->local_bytes;
    error_set(error, ERROR_MEMORY, "a product needs more scratch memory than it did before");
    return NULL;
}

/* The library takes a token only as a tensor of its own kind. */
static void wrap_tokens(Capture *c) {
    Executor *e = &c->executor;
    for (size_t i = 0; i < c->segment->ports.count; i++) {
        const Port *p = &c->segment->ports.at[i];
        if (p->token && !p->is_result)
            executor_require(
                e, e->host->make_token(e->host, p->token, &e->buffers[p->buffer], &e->cause));
    }
}

/* The library's own stays, for any later step of the segment that reads it. */
static void copy_token_out(Capture *c, uint32_t buffer, void *to) {
    Executor *e = &c->executor;
    const Port *port = c->segment->ports.at;
    while (port->buffer != buffer)
        port++;
    if (!tokens_locate(e, buffer, port->token))
        arena_fail(e->arena, ERROR_UNSUPPORTED, "a library op lays a result out another way");
    copy(e, to, e->buffers[buffer].data, port->bytes);
}

/* The library allocates its results in the pool. One that is a port must be copied out of there. */
static void capture_library(Capture *c, const Step *step) {
    Executor *e = &c->executor;
    const Gcd__Library *op = step->library;
    Memory *ports = NEW_ARRAY(e->arena, Memory, op->n_results);
    for (size_t i = 0; i < op->n_results; i++)
        ports[i] = e->buffers[op->results[i]->buffer];
    executor_step(e, step);
    for (size_t i = 0; i < op->n_results; i++) {
        uint32_t buffer = op->results[i]->buffer;
        if (ports[i].data && op->results[i]->type) {
            Tensor result;
            executor_resolve(e, op->results[i], &result);
            copy(e, ports[i].data, result.memory.data, tensor_bytes(&result));
            executor_release(e, &e->buffers[buffer]);
            e->buffers[buffer] = ports[i];
        } else if (ports[i].data) {
            copy_token_out(c, buffer, ports[i].data);
        }
    }
}

static void capture_steps(void *context) {
    Capture *c = context;
    Executor *e = &c->executor;
    wrap_tokens(c);
    for (size_t i = c->segment->first; i < c->segment->end; i++) {
        const Step *step = e->fit.plan->steps[i];
        switch (step_kind(step)) {
        case STEP_ALLOCATE: break; /* every buffer has its place already */
        case STEP_FREE: executor_release(e, &e->buffers[step->free]); break;
        case STEP_LAUNCH:
        case STEP_MATMUL:
        case STEP_CONVOLUTION:
        case STEP_OPAQUE: executor_step(e, step); break;
        case STEP_LIBRARY: capture_library(c, step); break;
        }
    }
}

static void *capture(Capture *c, Error *error) {
    Executor *e = &c->executor;
    Error later;
    if (!e->device->methods->begin_capture(e->device, error))
        return NULL;
    bool done = arena_try(e->arena, capture_steps, c, error);
    void *graph = e->device->methods->end_capture(e->device, done ? error : &later);
    for (size_t i = 0; i < e->fit.plan->n_buffers; i++)
        executor_release(e, &e->buffers[i]);
    if (graph && !done)
        e->device->methods->forget(e->device, graph);
    return done ? graph : NULL;
}

static void *capture_in_host(Capture *c, Error *error) {
    Workspace *workspace = c->backing->workspace;
    if (workspace->enter && !workspace->enter(workspace, c->executor.stream, error))
        return NULL;
    c->executor.host->is_recording = true;
    void *graph = capture(c, error);
    c->executor.host->is_recording = false;
    if (workspace->leave)
        workspace->leave(workspace);
    return graph;
}

Recording *recording_make(const Executor *e, const Segment *s, const Backing *backing,
                          Error *error) {
    Recording *made = calloc(1, sizeof *made + s->ports.count * sizeof(void *));
    Memory *buffers = calloc(e->fit.plan->n_buffers, sizeof *buffers);
    Capture c = {{{take_scratch},
                  e->arena,
                  e->device,
                  e->host,
                  e->device->side_stream,
                  e->call,
                  e->fit,
                  buffers},
                 s,
                 backing};
    if (made && buffers) {
        for (size_t i = 0; i < s->ports.count; i++) {
            const Port *port = &s->ports.at[i];
            void *own = e->buffers[port->buffer].data;
            buffers[port->buffer].data = made->addresses[i] =
                recording_can_stage(port, own) ? port->stage->data : own;
        }
        for (size_t i = 0; i < s->locals.count; i++) {
            const Local *local = &s->locals.at[i];
            char *home =
                local->home == IN_WORKSPACE ? backing->workspace->data : buffers[local->home].data;
            buffers[local->buffer].data = home ? home + local->offset : NULL;
        }
        made->graph = capture_in_host(&c, error);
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

bool recording_differs(const Recording *recording, const Executor *e, const Segment *s,
                       size_t port) {
    const Port *p = &s->ports.at[port];
    const void *baked = recording->addresses[port], *own = e->buffers[p->buffer].data;
    return baked != own && p->bytes && !(recording_can_stage(p, own) && baked == p->stage->data);
}

static void copy_staged(const Recording *recording, Executor *e, const Segment *s, bool results) {
    for (size_t i = 0; i < s->ports.count; i++) {
        const Port *p = &s->ports.at[i];
        void *own = e->buffers[p->buffer].data;
        void *baked = recording->addresses[i];
        if (p->is_result == results && baked != own)
            copy(e, results ? own : baked, results ? baked : own, p->bytes);
    }
}

void recording_replay(const Recording *recording, Executor *e, const Segment *s) {
    e->call->began = true;
    copy_staged(recording, e, s, false);
    executor_require(e,
                     e->device->methods->replay(e->device, recording->graph, e->stream, &e->cause));
    copy_staged(recording, e, s, true);
    for (size_t i = 0; i < s->dying.count; i++)
        executor_free(e, s->dying.at[i]);
}
