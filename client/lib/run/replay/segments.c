#include "client/lib/run/replay/segments.h"

#include "client/lib/run/replay/tokens.h"

enum {
    /* Of a library step's result that must leave the graph's pool. The GPU copies so much in about
     * the time that it takes the host to launch another graph. */
    MOST_COPIED = 16 << 20,
    /* A segment has all its results from its start, and frees nothing until its end. What that adds
     * to the memory in use may be this part of the plan's inputs and outputs, or these bytes. */
    DELAYED_PART = 32,
    LEAST_DELAYED = 8 << 20,
};

typedef struct {
    Arena *arena;
    const Executor *e;
    const Plan *plan;
    const Token *const *tokens;
    Lifetime *lifetimes;          /* by buffer */
    const Segment **last_port_of; /* by buffer: the last segment that made it a port */
    size_t step;                  /* at hand, while lifetimes are found */
    Segment *segment;             /* at hand, while its ports are found */
    size_t end, made, freed; /* while the segment that ends there grows towards the first step */
    Segmentation segmentation;
} Divider;

static void note_lifetime(void *context, BufferAccess access) {
    Divider *d = context;
    if (access.kind == ACCESS_ALLOCATE || access.kind == ACCESS_RESULT)
        d->lifetimes[access.buffer].birth = d->step + 1;
    else if (access.kind == ACCESS_FREE)
        d->lifetimes[access.buffer].death = d->step + 1;
}

static void find_lifetimes(Divider *d) {
    for (size_t b = 0; b < d->plan->n_buffers; b++)
        d->lifetimes[b].death = SIZE_MAX;
    for (d->step = 0; d->step < d->plan->n_steps; d->step++)
        step_visit_buffers(d->plan->steps[d->step], note_lifetime, d);
}

static const Token *token_of(const Divider *d, uint32_t buffer) {
    return d->tokens ? d->tokens[buffer] : NULL;
}

static size_t bytes_of(const Divider *d, uint32_t buffer) {
    const Token *token = token_of(d, buffer);
    return token ? token->bytes : executor_buffer_bytes(d->e, buffer);
}

static bool is_static(const Divider *d, uint32_t buffer) {
    const Invocation *call = d->e->call;
    return buffer < call->input_count && call->is_static && call->is_static[buffer];
}

/* PyTorch's generator serves no capture but its own. Backward draws from its tokens. */
static bool can_capture_library(const Divider *d, const Gcd__Library *op, size_t end) {
    bool can = d->e->host->library_settings && (op->backward || !plan_library_draws(op)) &&
               tokens_can_be_captured(d->tokens, op);
    for (size_t i = 0; i < op->n_results; i++) {
        uint32_t buffer = op->results[i]->buffer;
        can = can && (d->lifetimes[buffer].death <= end || bytes_of(d, buffer) <= MOST_COPIED);
    }
    return can;
}

static bool can_capture(const Divider *d, const Step *step, size_t end) {
    switch (step_kind(step)) {
    case STEP_ALLOCATE:
    case STEP_FREE:
    case STEP_LAUNCH:
    case STEP_CONVOLUTION:
    case STEP_MATMUL: return true;
    case STEP_LIBRARY: return can_capture_library(d, step->library, end);
    case STEP_OPAQUE: return step_is_triton(step);
    }
    return false;
}

/* A staged buffer is copied one way only, so one from outside must not be changed and read again.
 */
static void add_port(Divider *d, uint32_t buffer, bool is_born, bool dies) {
    bool is_input = buffer < d->e->call->input_count;
    Port port = {buffer, bytes_of(d, buffer), is_born, is_static(d, buffer),
                 .token = token_of(d, buffer)};
    port.may_be_staged =
        is_input ? !port.is_static && !d->plan->inputs[buffer]->mutated : is_born || dies;
    PUSH(d->arena, d->segment->ports, port);
    d->last_port_of[buffer] = d->segment;
}

static void note_access(void *context, BufferAccess access) {
    Divider *d = context;
    Segment *s = d->segment;
    Lifetime lifetime = d->lifetimes[access.buffer];
    bool is_born = lifetime.birth > s->first, dies = lifetime.death <= s->end;
    if (is_born && dies)
        return;
    if (access.kind == ACCESS_FREE)
        PUSH(d->arena, s->dying, access.buffer);
    else if (d->last_port_of[access.buffer] != s)
        add_port(d, access.buffer, is_born, dies);
}

static void add_segment(Divider *d, size_t first, size_t end, size_t least) {
    Step **steps = d->plan->steps;
    while (first < end && step_kind(steps[first]) == STEP_FREE)
        first++;
    Segment found = {first, end};
    for (size_t i = first; i < end; i++)
        found.launches += step_kind(steps[i]) != STEP_ALLOCATE && step_kind(steps[i]) != STEP_FREE;
    if (found.launches < least)
        return;
    Segment *s = d->segment = arena_copy(d->arena, &found, sizeof found);
    for (size_t i = first; i < end; i++)
        step_visit_buffers(steps[i], note_access, d);
    s->locals = locals_place(d->arena, d->e, d->lifetimes, first, end);
    size_t bytes = locals_workspace_bytes(s->locals);
    if (bytes > d->segmentation.local_bytes)
        d->segmentation.local_bytes = bytes;
    PUSH(d->arena, d->segmentation.segments, s);
}

static size_t most_delayed(const Divider *d) {
    size_t bytes = 0;
    for (uint32_t b = 0; b < d->plan->n_buffers; b++)
        if (b < d->plan->n_inputs || d->lifetimes[b].death == SIZE_MAX)
            bytes += bytes_of(d, b);
    return bytes / DELAYED_PART > LEAST_DELAYED ? bytes / DELAYED_PART : LEAST_DELAYED;
}

/* Only backward frees inputs, whose memory the plain steps would give to the gradients. */
static void note_delay(void *context, BufferAccess access) {
    Divider *d = context;
    bool is_birth = access.kind == ACCESS_ALLOCATE || access.kind == ACCESS_RESULT;
    if (is_birth && d->lifetimes[access.buffer].death > d->end)
        d->made += bytes_of(d, access.buffer);
    if (access.kind == ACCESS_FREE && access.buffer < d->plan->n_inputs &&
        !is_static(d, access.buffer))
        d->freed += bytes_of(d, access.buffer);
}

/* It goes from the last step, since whether a library step fits depends on where its segment ends.
 */
Segmentation segments_divide(Arena *arena, const Executor *e, const Token *const *tokens,
                             size_t least) {
    const Plan *plan = e->fit.plan;
    Divider d = {arena,
                 e,
                 plan,
                 tokens,
                 NEW_ARRAY(arena, Lifetime, plan->n_buffers),
                 NEW_ARRAY(arena, const Segment *, plan->n_buffers),
                 .end = plan->n_steps};
    find_lifetimes(&d);
    size_t most = d.segmentation.most_delayed = most_delayed(&d);
    for (size_t i = d.end; i--;) {
        const Step *step = plan->steps[i];
        bool is_full = step_kind(step) == STEP_FREE && d.made > most && d.freed > most;
        if (is_full || !can_capture(&d, step, d.end)) {
            add_segment(&d, i + 1, d.end, least);
            d.end = i;
            d.made = d.freed = 0;
        } else {
            step_visit_buffers(step, note_delay, &d);
        }
    }
    add_segment(&d, 0, d.end, least);
    return d.segmentation;
}
