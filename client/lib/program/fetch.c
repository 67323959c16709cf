#include "client/lib/program/fetch.h"

#include <stdlib.h>

#include "client/lib/daemon/ask.h"
#include "client/lib/daemon/dump.h"
#include "client/lib/program/tuning.h"
#include "common/log.h"
#include "common/plan/plan.h"

static void bind(const Plan *plan, Binding *bindings, Size size, Binding place) {
    const SizeExpr *e = size_is_constant(size) ? NULL : plan->exprs[size_entry(size)];
    if (e && e->op == GCD__SIZE_EXPR__OP__SYMBOL && bindings[e->a].kind < place.kind)
        bindings[e->a] = place;
}

static Binding *bind_symbols(Arena *arena, const Plan *plan) {
    Binding *bindings = NEW_ARRAY(arena, Binding, plan->n_symbols);
    for (size_t i = 0; i < plan->n_inputs; i++) {
        const Type *type = plan_input_type(plan, i);
        if (!type && plan->inputs[i]->input)
            bind(plan, bindings, plan->inputs[i]->input->scalar, (Binding){IN_SCALAR, i});
        for (size_t d = 0; type && d < type->n_sizes; d++) {
            bind(plan, bindings, type->sizes[d], (Binding){IN_SIZE, i, d});
            bind(plan, bindings, type->strides[d], (Binding){IN_STRIDE, i, d});
        }
    }
    for (size_t s = 0; s < plan->n_symbols; s++)
        if (!bindings[s].kind && plan->symbols[s]->min != plan->symbols[s]->max)
            arena_fail(
                arena, ERROR_INVALID,
                "symbol %zu is no input's size, stride or value, so a call cannot give it one", s);
    return bindings;
}

static Options *copy_options(Arena *arena, const Options *base) {
    Options *options = MESSAGE(arena, options);
    options->target = arena_format(arena, "%s", base->target);
    options->hosted = base->hosted;
    options->wide_index = base->wide_index;
    for (size_t i = 0; i < base->n_skips; i++) {
        Gcd__Skip *skip = arena_copy(arena, base->skips[i], sizeof *skip);
        skip->pass = arena_format(arena, "%s", skip->pass);
        ADD(arena, options, skips, skip);
    }
    return options;
}

static void widen_options(Arena *arena, Options *options, const VariantRequest *asked) {
    const Needs *needs = asked->needs;
    const Plan *backward = asked->first->plans[BACKWARD];
    size_t before = asked->graph->n_inputs, saved = asked->first->artifact->saved;
    options->wide_index |= needs->wide;
    for (size_t s = 0; needs->bounds && s < asked->graph->n_symbols; s++)
        ADD(arena, options, bounds, needs->bounds[s]);
    for (size_t i = 0, old = 0; i < before + (backward ? backward->n_inputs : 0); i++) {
        bool was = old < asked->options->n_unaligned && asked->options->unaligned[old] == i;
        bool given = needs->inputs && (i >= before) == (needs->direction == BACKWARD);
        old += was;
        if (was || (given && !tensor_is_aligned(&needs->inputs[i < before ? i : i - before])))
            ADD(arena, options, unaligned, (uint32_t)i);
    }
    for (size_t i = 0; needs->direction == FORWARD && i < asked->options->n_incoming; i++)
        ADD(arena, options, incoming, asked->options->incoming[i]);
    for (size_t i = saved; backward && needs->direction == BACKWARD && i < backward->n_inputs; i++)
        if (needs->inputs[i].dtype)
            ADD(arena, options, incoming, (uint32_t)(i - saved));
}

static bool has_same_convention(const Plan *a, const Plan *b) {
    return a && b ? a->n_inputs == b->n_inputs && a->n_outputs == b->n_outputs : a == b;
}

static bool fits_graph(const VariantRequest *asked, const Variant *v) {
    const Graph *graph = asked->graph;
    const Plan *forward = v->plans[FORWARD];
    const Variant *first = asked->first ? asked->first : v;
    return v->compiled->n_binaries == v->artifact->n_kernels &&
           forward->n_inputs == graph->n_inputs &&
           forward->n_outputs >= graph->n_outputs + v->artifact->saved &&
           has_same_convention(forward, first->plans[FORWARD]) &&
           has_same_convention(v->plans[BACKWARD], first->plans[BACKWARD]);
}

static const Gcd__Compiled *ask_daemon(Arena *arena, const VariantRequest *asked,
                                       Options *options) {
    Request *request = daemon_graph_request(arena, GCD__REQUEST__KIND_COMPILE, asked->graph,
                                            options, asked->cache);
    const Gcd__Compiled *compiled =
        daemon_ask(arena, asked->paths, START_IF_ABSENT, request, GCD__REPLY__KIND_COMPILED)
            ->compiled;
    dump_if_asked(arena, asked->paths, request, compiled->key);
    return compiled;
}

typedef struct {
    const VariantRequest *asked;
    Variant *variant;
    Device *device;
    Variant *offer; /* an earlier reply to the same request, whose choices are to be settled */
} Fetch;

static void fetch(void *context) {
    const Fetch *f = context;
    const VariantRequest *asked = f->asked;
    Variant *v = f->variant;
    Arena *arena = &v->arena;
    Options *options = copy_options(arena, asked->options);
    if (asked->needs)
        widen_options(arena, options, asked);
    v->options = arena_copy(arena, options, sizeof *options);
    if (f->offer)
        v->times = tuning_pick(arena, f->offer, asked, f->device, options);
    v->compiled = asked->stored.data ? UNPACK(arena, compiled, asked->stored)
                                     : ask_daemon(arena, asked, options);
    v->artifact = UNPACK(arena, artifact, v->compiled->artifact);
    wire_require_known_fields(arena, &v->artifact->base);
    plan_validate(arena, v->artifact);
    v->plans[FORWARD] = v->artifact->forward;
    v->plans[BACKWARD] = v->artifact->backward;
    if (!fits_graph(asked, v))
        arena_fail(arena, ERROR_DAEMON, "%s does not fit the graph",
                   asked->stored.data ? "the plan" : "the daemon's reply");
    for (Direction d = FORWARD; d <= BACKWARD && v->plans[d]; d++)
        v->bindings[d] = bind_symbols(arena, v->plans[d]);
    v->kernels = NEW_ARRAY(arena, LoadedKernel, v->artifact->n_kernels);
}

static Variant *fetch_new(const VariantRequest *request, Device *device, Variant *offer,
                          Error *error) {
    Variant *v = calloc(1, sizeof *v);
    if (!v) {
        error_set(error, ERROR_MEMORY, "out of memory");
        return NULL;
    }
    if (arena_try(&v->arena, fetch, &(Fetch){request, v, device, offer}, error))
        return v;
    variant_free(v, device);
    return NULL;
}

Variant *fetch_variant(const VariantRequest *request, Device *device, Error *error) {
    double started = log_clock();
    Variant *v = fetch_new(request, device, NULL, error), *offer = v;
    if (v && v->artifact->n_choices && device && !request->stored.data) {
        v = fetch_new(request, device, offer, error);
        variant_free(offer, device);
    }
    if (!v)
        return NULL;
    v->request_seconds = log_clock() - started;
    bool ready = !device || variant_load(v, device, error);
    v->load_seconds = log_clock() - started - v->request_seconds;
    if (ready)
        return v;
    variant_free(v, device);
    return NULL;
}
