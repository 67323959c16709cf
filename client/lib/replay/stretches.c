#include "client/lib/replay/stretches.h"

#include <math.h>
#include <string.h>

/* Estimates, not tuned. On an H200 they pick the two launch-bound workloads of the benchmark. */
static const double LAUNCH_SECONDS = 8e-6, LIBRARY_SECONDS = 30e-6;
static const double BYTES_A_SECOND = 2e12, SHORT_FLOPS = 4e14, LONG_FLOPS = 4e13;

enum {
    MOST_THREAD_BYTES = 1024, /* a kernel that gathers from a large table reads little of it */
    MOST_COPIED = 2 << 20,    /* of a library step's result that must leave the graph's pool */
    LOCAL_ALIGNMENT = 512,    /* as PyTorch's allocator gives */
};

static size_t bytes_of(const Walk *w, uint32_t number) {
    const Gcd__Buffer *buffer = w->fit.plan->buffers[number];
    if (number < w->call->input_count)
        return tensor_bytes(&w->call->inputs[number]);
    return (size_t)size_value(buffer->elements, w->fit.values) *
           (size_t)dtype_info((DType)buffer->dtype)->bytes;
}

static double bytes_of_views(const Walk *w, View *const *views, size_t count) {
    double bytes = 0;
    for (size_t i = 0; i < count; i++) {
        Tensor t;
        tensor_of_type(&t, views[i]->type, w->fit.values);
        bytes += (double)tensor_bytes(&t);
    }
    return bytes;
}

static double launch_seconds(const Walk *w, const Gcd__Launch *launch) {
    double total = 0;
    for (size_t k = 0; k < launch->n_parts; k++) {
        const Gcd__Part *part = launch->parts[k];
        double threads = (double)size_value(part->blocks, w->fit.values) * launch->threads;
        for (size_t i = 0; i < part->n_buffers; i++)
            total += fmin((double)bytes_of(w, part->buffers[i]), threads * MOST_THREAD_BYTES);
    }
    return total / BYTES_A_SECOND;
}

static double matmul_seconds(const Walk *w, const Gcd__Matmul *matmul) {
    Tensor a, out;
    tensor_of_type(&a, matmul->a->type, w->fit.values);
    tensor_of_type(&out, matmul->out->type, w->fit.values);
    double flops = 2.0 * (double)tensor_span(&out) * (double)a.sizes[2];
    bool is_short = dtype_info(a.dtype)->bytes == 2 || matmul->tf32;
    return fmax(flops / (is_short ? SHORT_FLOPS : LONG_FLOPS),
                bytes_of_views(w, (View *[]){matmul->a, matmul->b, matmul->out}, 3) /
                    BYTES_A_SECOND);
}

bool stretches_are_launch_bound(const Walk *w) {
    double spare = 0;
    for (size_t i = 0; i < w->fit.plan->n_steps; i++) {
        const Step *step = w->fit.plan->steps[i];
        if (step->kind_case == GCD__STEP__KIND_LAUNCH) {
            spare += LAUNCH_SECONDS - launch_seconds(w, step->launch);
        } else if (step->kind_case == GCD__STEP__KIND_MATMUL) {
            spare += LAUNCH_SECONDS - matmul_seconds(w, step->matmul);
        } else if (step->kind_case == GCD__STEP__KIND_LIBRARY) {
            const Gcd__Library *op = step->library;
            spare += LIBRARY_SECONDS - (bytes_of_views(w, op->operands, op->n_operands) +
                                        bytes_of_views(w, op->results, op->n_results)) /
                                           BYTES_A_SECOND;
        }
    }
    return spare > 0;
}

typedef struct {
    Arena *arena;
    const Walk *w;
    const Plan *plan;
    size_t *births,
        *deaths; /* by buffer: one more than its step; 0 for an input, SIZE_MAX for never */
    const Stretch **porters; /* by buffer: the last stretch that made it a port */
    LIST(uint32_t) results;  /* of the stretch at hand */
    Local *live;             /* its locals, in the order of their offsets */
    size_t live_count;
    Division division;
} Divider;

static void find_lives(Divider *d) {
    for (size_t b = 0; b < d->plan->n_buffers; b++)
        d->deaths[b] = SIZE_MAX;
    for (size_t i = 0; i < d->plan->n_steps; i++) {
        const Step *step = d->plan->steps[i];
        if (step->kind_case == GCD__STEP__KIND_ALLOCATE)
            d->births[step->allocate] = i + 1;
        if (step->kind_case == GCD__STEP__KIND_FREE)
            d->deaths[step->free] = i + 1;
        for (size_t k = 0;
             step->kind_case == GCD__STEP__KIND_LIBRARY && k < step->library->n_results; k++)
            d->births[step->library->results[k]->buffer] = i + 1;
    }
}

/* Tokens are the library's own tensors, and its dropout draws from PyTorch's generator. */
static bool can_capture(const Divider *d, const Step *step, size_t end) {
    if (step->kind_case != GCD__STEP__KIND_LIBRARY)
        return step->kind_case != GCD__STEP__KIND_OPAQUE;
    const Gcd__Library *op = step->library;
    bool can = d->w->host->library_settings && !(op->n_reals && op->reals[0] != 0);
    for (size_t i = 0; i < op->n_operands; i++)
        can = can && op->operands[i]->type;
    for (size_t i = 0; i < op->n_results; i++) {
        uint32_t buffer = op->results[i]->buffer;
        can = can && op->results[i]->type &&
              (d->deaths[buffer] <= end || bytes_of(d->w, buffer) <= MOST_COPIED);
    }
    return can;
}

/* A staged buffer is copied one way only, so one from outside must not be changed and read again.
 */
static void use(Divider *d, Stretch *s, uint32_t buffer) {
    bool is_born = d->births[buffer] > s->first, dies = d->deaths[buffer] <= s->end;
    if ((is_born && dies) || d->porters[buffer] == s)
        return;
    d->porters[buffer] = s;
    const Invocation *call = d->w->call;
    bool is_input = buffer < call->input_count;
    Port port = {buffer, bytes_of(d->w, buffer), is_born,
                 is_input && call->is_static && call->is_static[buffer]};
    port.may_be_staged =
        is_input ? !port.is_static && !d->plan->inputs[buffer]->mutated : is_born || dies;
    PUSH(d->arena, s->ports, port);
}

static void use_views(Divider *d, Stretch *s, View *const *views, size_t count) {
    for (size_t i = 0; i < count; i++)
        use(d, s, views[i]->buffer);
}

/* In the first gap of that home that is large enough. */
static Local find_gap(const Divider *d, uint32_t buffer, uint32_t home) {
    size_t bytes =
        (bytes_of(d->w, buffer) + LOCAL_ALIGNMENT - 1) / LOCAL_ALIGNMENT * LOCAL_ALIGNMENT;
    size_t start = 0;
    for (size_t at = 0; at < d->live_count && d->live[at].offset < start + bytes; at++)
        if (d->live[at].home == home && d->live[at].end > start)
            start = d->live[at].end;
    return (Local){buffer, home, start, start + bytes};
}

static Local find_place(const Divider *d, uint32_t buffer) {
    for (size_t i = 0; i < d->results.count; i++) {
        uint32_t home = d->results.at[i];
        if (d->births[home] < d->deaths[buffer] || bytes_of(d->w, home) < bytes_of(d->w, buffer))
            continue;
        Local local = find_gap(d, buffer, home);
        if (local.end <= bytes_of(d->w, home))
            return local;
    }
    return find_gap(d, buffer, IN_WORKSPACE);
}

static void place_local(Divider *d, Stretch *s, uint32_t buffer) {
    Local local = find_place(d, buffer);
    size_t at = d->live_count++;
    for (; at && d->live[at - 1].offset > local.offset; at--)
        d->live[at] = d->live[at - 1];
    d->live[at] = local;
    if (local.home == IN_WORKSPACE && local.end > d->division.local_bytes)
        d->division.local_bytes = local.end;
    PUSH(d->arena, s->locals, local);
}

static void note_death(Divider *d, Stretch *s, uint32_t buffer) {
    if (d->births[buffer] <= s->first)
        PUSH(d->arena, s->dying, buffer);
    for (size_t at = 0; at < d->live_count; at++)
        if (d->live[at].buffer == buffer)
            memmove(&d->live[at], &d->live[at + 1], (--d->live_count - at) * sizeof(Local));
}

static void take_step(Divider *d, Stretch *s, const Step *step) {
    if (step->kind_case == GCD__STEP__KIND_ALLOCATE) {
        (d->deaths[step->allocate] <= s->end ? place_local : use)(d, s, step->allocate);
    } else if (step->kind_case == GCD__STEP__KIND_FREE) {
        note_death(d, s, step->free);
    } else if (step->kind_case == GCD__STEP__KIND_LAUNCH) {
        for (size_t k = 0; k < step->launch->n_parts; k++)
            for (size_t i = 0; i < step->launch->parts[k]->n_buffers; i++)
                use(d, s, step->launch->parts[k]->buffers[i]);
    } else if (step->kind_case == GCD__STEP__KIND_MATMUL) {
        const Gcd__Matmul *m = step->matmul;
        use_views(d, s, (View *[]){m->a, m->b, m->out, m->bias}, m->bias ? 4 : 3);
    } else {
        use_views(d, s, step->library->operands, step->library->n_operands);
        use_views(d, s, step->library->results, step->library->n_results);
    }
}

/* A stretch has all its results from its start, and frees nothing until its end. */
static size_t delayed_bytes(const Divider *d, const Stretch *s) {
    size_t made = 0, freed = 0;
    for (size_t i = 0; i < s->ports.count; i++)
        made += s->ports.at[i].is_result ? s->ports.at[i].bytes : 0;
    for (size_t i = 0; i < s->dying.count; i++)
        freed += bytes_of(d->w, s->dying.at[i]);
    return made < freed ? made : freed;
}

static void add_stretch(Divider *d, size_t first, size_t end, size_t least) {
    Step **steps = d->plan->steps;
    while (first < end && steps[first]->kind_case == GCD__STEP__KIND_FREE)
        first++;
    Stretch found = {first, end};
    for (size_t i = first; i < end; i++)
        found.launches += steps[i]->kind_case != GCD__STEP__KIND_ALLOCATE &&
                          steps[i]->kind_case != GCD__STEP__KIND_FREE;
    if (found.launches < least)
        return;
    Stretch *s = arena_copy(d->arena, &found, sizeof found);
    d->results.count = 0;
    for (size_t i = first; i < end; i++)
        if (steps[i]->kind_case == GCD__STEP__KIND_ALLOCATE && d->deaths[steps[i]->allocate] > end)
            PUSH(d->arena, d->results, steps[i]->allocate);
    for (size_t i = first; i < end; i++)
        take_step(d, s, steps[i]);
    size_t delayed = delayed_bytes(d, s);
    if (delayed > d->division.delayed_bytes)
        d->division.delayed_bytes = delayed;
    PUSH(d->arena, d->division.stretches, s);
}

/* It goes from the last step, since whether a library step fits depends on where its stretch ends.
 */
Division stretches_divide(Arena *arena, const Walk *w, size_t least) {
    const Plan *plan = w->fit.plan;
    Divider d = {arena,
                 w,
                 plan,
                 NEW_ARRAY(arena, size_t, plan->n_buffers),
                 NEW_ARRAY(arena, size_t, plan->n_buffers),
                 NEW_ARRAY(arena, const Stretch *, plan->n_buffers),
                 .live = NEW_ARRAY(arena, Local, plan->n_buffers + 1)};
    find_lives(&d);
    size_t end = plan->n_steps;
    for (size_t i = end; i--;) {
        if (!can_capture(&d, plan->steps[i], end)) {
            add_stretch(&d, i + 1, end, least);
            end = i;
        }
    }
    add_stretch(&d, 0, end, least);
    return d.division;
}
