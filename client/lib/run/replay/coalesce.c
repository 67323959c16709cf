#include "client/lib/run/replay/coalesce.h"

static bool has_opaque_steps(const Plan *plan) {
    for (size_t i = 0; i < plan->n_steps; i++)
        if (step_kind(plan->steps[i]) == STEP_OPAQUE)
            return true;
    return false;
}

/* By buffer. An opaque op could see the rest of an allocation, as could the caller of an output. */
static const bool *find_private(Arena *arena, const Executor *e) {
    const Variant *v = e->fit.variant;
    const Plan *plan = e->fit.plan;
    bool *is_private = NEW_ARRAY(arena, bool, plan->n_buffers);
    if (e->call->direction != FORWARD || !v->plans[BACKWARD] || has_opaque_steps(plan) ||
        has_opaque_steps(v->plans[BACKWARD]))
        return is_private;
    size_t first_saved = plan->n_outputs - v->artifact->saved;
    for (size_t i = first_saved; i < plan->n_outputs; i++)
        if (plan->outputs[i]->kind == GCD__OUTPUT__KIND__FRESH)
            is_private[plan->outputs[i]->view->buffer] = true;
    for (size_t i = 0; i < plan->n_outputs; i++)
        if (plan->outputs[i]->view &&
            (i < first_saved || plan->outputs[i]->kind != GCD__OUTPUT__KIND__FRESH))
            is_private[plan->outputs[i]->view->buffer] = false;
    return is_private;
}

void coalesce_saved(Arena *arena, const Executor *e, Segment *s, size_t most) {
    const bool *is_private = find_private(arena, e);
    Coalesced *open[DTYPE_COUNT] = {0};
    for (size_t i = 0; i < s->ports.count; i++) {
        const Port *p = &s->ports.at[i];
        size_t room = locals_round_up(p->bytes);
        if (!p->is_result || p->token || !is_private[p->buffer] || !room || room > most / 2)
            continue;
        DType dtype = (DType)e->fit.plan->buffers[p->buffer]->dtype;
        if (!open[dtype] || open[dtype]->bytes + room > most) {
            open[dtype] = arena_copy(arena, &(Coalesced){dtype}, sizeof(Coalesced));
            PUSH(arena, s->coalesced, open[dtype]);
        }
        PUSH(arena, open[dtype]->ports, i);
        open[dtype]->bytes += room;
    }
}

static void allocate(Executor *e, const Segment *s, const Coalesced *c) {
    Host *host = e->host;
    size_t width = (size_t)dtype_info(c->dtype)->bytes;
    Tensor part = {.dtype = c->dtype, .rank = 1, .strides = {1}};
    bool done =
        host->allocate(host, c->dtype, (int64_t)(c->bytes / width), &part.memory, &e->cause);
    for (size_t i = 0; done && i < c->ports.count; i++) {
        const Port *p = &s->ports.at[c->ports.at[i]];
        part.sizes[0] = (int64_t)(p->bytes / width);
        done = host->part(host, &part, &e->buffers[p->buffer], &e->cause);
        part.offset += (int64_t)(locals_round_up(p->bytes) / width);
    }
    executor_release(e, &part.memory);
    executor_require(e, done);
}

void coalesce_allocate(Executor *e, const Segment *s) {
    for (size_t i = 0; e->host->part && i < s->coalesced.count; i++)
        allocate(e, s, s->coalesced.at[i]);
}
