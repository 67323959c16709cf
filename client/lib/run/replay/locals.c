#include "client/lib/run/replay/locals.h"

#include <string.h>

typedef struct {
    const Executor *e;
    const Lifetime *lifetimes;
    LIST(uint32_t) results; /* allocated by these steps, and freed after them */
    Local *live;            /* in the order of their offsets */
    size_t live_count;
} Placer;

/* In the first gap of that home that is large enough. */
static Local find_gap(const Placer *p, uint32_t buffer, uint32_t home) {
    size_t bytes = locals_round_up(executor_buffer_bytes(p->e, buffer)), start = 0;
    for (size_t at = 0; at < p->live_count && p->live[at].offset < start + bytes; at++)
        if (p->live[at].home == home && p->live[at].end > start)
            start = p->live[at].end;
    return (Local){buffer, home, start, start + bytes};
}

static Local find_place(const Placer *p, uint32_t buffer) {
    for (size_t i = 0; i < p->results.count; i++) {
        uint32_t home = p->results.at[i];
        size_t room = executor_buffer_bytes(p->e, home);
        if (p->lifetimes[home].birth < p->lifetimes[buffer].death ||
            room < executor_buffer_bytes(p->e, buffer))
            continue;
        Local local = find_gap(p, buffer, home);
        if (local.end <= room)
            return local;
    }
    return find_gap(p, buffer, IN_WORKSPACE);
}

static Local occupy(Placer *p, uint32_t buffer) {
    Local local = find_place(p, buffer);
    size_t at = p->live_count++;
    for (; at && p->live[at - 1].offset > local.offset; at--)
        p->live[at] = p->live[at - 1];
    return p->live[at] = local;
}

static void vacate(Placer *p, uint32_t buffer) {
    for (size_t at = 0; at < p->live_count; at++)
        if (p->live[at].buffer == buffer)
            memmove(&p->live[at], &p->live[at + 1], (--p->live_count - at) * sizeof(Local));
}

Locals locals_place(Arena *arena, const Executor *e, const Lifetime *lifetimes, size_t first,
                    size_t end) {
    Step **steps = e->fit.plan->steps;
    Placer p = {e, lifetimes, .live = NEW_ARRAY(arena, Local, end - first)};
    Locals locals = {0};
    for (size_t i = first; i < end; i++)
        if (step_kind(steps[i]) == STEP_ALLOCATE && lifetimes[steps[i]->allocate].death > end)
            PUSH(arena, p.results, steps[i]->allocate);
    for (size_t i = first; i < end; i++) {
        if (step_kind(steps[i]) == STEP_FREE) {
            vacate(&p, steps[i]->free);
        } else if (step_kind(steps[i]) == STEP_ALLOCATE &&
                   lifetimes[steps[i]->allocate].death <= end) {
            Local local = occupy(&p, steps[i]->allocate);
            PUSH(arena, locals, local);
        }
    }
    return locals;
}

size_t locals_workspace_bytes(Locals locals) {
    size_t bytes = 0;
    for (size_t i = 0; i < locals.count; i++)
        if (locals.at[i].home == IN_WORKSPACE && locals.at[i].end > bytes)
            bytes = locals.at[i].end;
    return bytes;
}
