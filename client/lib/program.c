/* Compiling and loading a program's variants. */
#include "client/lib/program.h"

#include <stdlib.h>
#include <string.h>

#include "client/lib/daemon.h"
#include "client/lib/dump.h"
#include "common/log.h"
#include "common/plan.h"
#include "common/settings.h"

typedef struct {
    Program *program;
    Variant *variant;
    const Options *base;
    const Needs *needs; /* NULL for the first variant */
    const Places *places;
} Fetch;

static const double RETRY_SECONDS = 60; /* before a forward variant is asked for again */

static Request *compile_request(Arena *arena, Gcd__Request__KindCase kind, Graph *graph,
                                Options *options, Gcd__Compile__Cache cache) {
    Request *request = MESSAGE(arena, request);
    request->kind_case = kind;
    request->compile = MESSAGE(arena, compile);
    request->compile->graph = graph;
    request->compile->options = options;
    request->compile->cache = cache;
    return request;
}

/* The daemon names a call by its position, and people know it by its line. */
static void add_line(Error *error, const ParsedGraph *source) {
    if (source->graph && error->call >= 0 && (size_t)error->call < source->graph->n_calls)
        error_wrap(error, "line %d", source->lines[error->call]);
}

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

static void widen_options(Arena *arena, Options *options, const Fetch *f) {
    const Needs *needs = f->needs;
    const Plan *backward = program_plan(f->program, BACKWARD);
    size_t before = f->program->source.graph->n_inputs, saved = program_saved(f->program);
    options->wide_index |= needs->wide;
    for (size_t i = 0, old = 0; i < before + (backward ? backward->n_inputs : 0); i++) {
        bool was = old < f->base->n_unaligned && f->base->unaligned[old] == i;
        bool given = (i >= before) == (needs->direction == BACKWARD);
        old += was;
        if (was || (given && !tensor_is_aligned(&needs->inputs[i < before ? i : i - before])))
            ADD(arena, options, unaligned, (uint32_t)i);
    }
    for (size_t i = 0; needs->direction == FORWARD && i < f->base->n_incoming; i++)
        ADD(arena, options, incoming, f->base->incoming[i]);
    for (size_t i = saved; backward && needs->direction == BACKWARD && i < backward->n_inputs; i++)
        if (needs->inputs[i].dtype)
            ADD(arena, options, incoming, (uint32_t)(i - saved));
}

static bool has_same_convention(const Plan *a, const Plan *b) {
    return a && b ? a->n_inputs == b->n_inputs && a->n_outputs == b->n_outputs : a == b;
}

static bool fits_graph(const Program *program, const Variant *v) {
    const Graph *graph = program->source.graph;
    const Plan *forward = v->plans[FORWARD];
    const Variant *first = program->first ? program->first : v;
    return v->compiled->n_binaries == v->artifact->n_kernels &&
           forward->n_inputs == graph->n_inputs &&
           forward->n_outputs >= graph->n_outputs + v->artifact->saved &&
           has_same_convention(forward, first->plans[FORWARD]) &&
           has_same_convention(v->plans[BACKWARD], first->plans[BACKWARD]);
}

static void fetch(void *context) {
    const Fetch *f = context;
    Variant *v = f->variant;
    Arena *arena = &v->arena;
    Options *options = copy_options(arena, f->base);
    if (f->needs)
        widen_options(arena, options, f);
    Graph *graph = f->program->source.graph;
    v->options = options;
    Request *request =
        compile_request(arena, GCD__REQUEST__KIND_COMPILE, graph, options, f->program->cache);
    v->compiled =
        daemon_ask(arena, f->places, START_IF_ABSENT, request, GCD__REPLY__KIND_COMPILED)->compiled;
    dump_if_asked(f->places, request, v->compiled->key);
    v->artifact = UNPACK(arena, artifact, v->compiled->artifact);
    wire_require_known_fields(arena, &v->artifact->base);
    plan_validate(arena, v->artifact);
    v->plans[FORWARD] = v->artifact->forward;
    v->plans[BACKWARD] = v->artifact->backward;
    if (!fits_graph(f->program, v))
        arena_fail(arena, ERROR_DAEMON, "the daemon's reply does not fit the graph");
    for (Direction d = FORWARD; d <= BACKWARD && v->plans[d]; d++)
        v->bindings[d] = bind_symbols(arena, v->plans[d]);
    v->kernels = NEW_ARRAY(arena, LoadedKernel, v->artifact->n_kernels);
}

static bool load(Device *device, Variant *v, Error *error) {
    if (!device->methods->enter(device, error))
        return false;
    while (v->loaded < v->artifact->n_kernels &&
           device->methods->load(device, v->compiled->binaries[v->loaded],
                                 v->artifact->kernels[v->loaded], v->compiled->nvrtc,
                                 &v->kernels[v->loaded], error))
        v->loaded++;
    device->methods->leave(device);
    return v->loaded == v->artifact->n_kernels;
}

static void free_variant(Device *device, Variant *v) {
    Error ignored;
    if (v->loaded && device->methods->enter(device, &ignored)) {
        for (size_t i = 0; i < v->loaded; i++)
            device->methods->unload(device, v->kernels[i]);
        device->methods->leave(device);
    }
    arena_free(&v->arena);
    free(v);
}

static Variant *new_variant(Fetch f, Error *error) {
    Device *device = f.program->device;
    Variant *v = f.variant = calloc(1, sizeof *v);
    if (!v) {
        error_set(error, ERROR_MEMORY, "out of memory");
        return NULL;
    }
    double started = log_clock();
    bool ready = arena_try(&v->arena, fetch, &f, error);
    v->request_seconds = log_clock() - started;
    ready = ready && (!device || load(device, v, error));
    v->load_seconds = log_clock() - started - v->request_seconds;
    if (ready)
        return v;
    add_line(error, &f.program->source);
    free_variant(device, v);
    return NULL;
}

/* Without its variant a forward call can still run uncompiled, and had better not wait each time. A
 * backward cannot, so it turns to a second daemon. */
static Variant *add_variant(Program *program, const Variant *last, const Needs *needs,
                            Error *error) {
    Fetch f = {program, NULL, last->options, needs, &program->places};
    if (needs->direction == FORWARD && log_clock() < program->retry_at) {
        *error = program->failure;
        return NULL;
    }
    Variant *v = new_variant(f, error);
    Places spare = program->places;
    Error ignored;
    f.places = &spare;
    if (!v && needs->direction == BACKWARD && places_choose_spare(&spare, &ignored))
        v = new_variant(f, &ignored);
    if (v)
        return v;
    error->code = error->code == ERROR_MEMORY ? ERROR_DAEMON : error->code; /* not the device's */
    program->failure = *error;
    program->retry_at = log_clock() + RETRY_SECONDS;
    return NULL;
}

Variant *program_next_variant(Program *program, Variant *last, const Needs *needs, Error *error) {
    if (last->next)
        return last->next;
    pthread_mutex_lock(&program->lock);
    if (!last->next)
        last->next = add_variant(program, last, needs, error);
    pthread_mutex_unlock(&program->lock);
    return last->next;
}

bool program_load(Program *program, Device *device, Error *error) {
    return load(program->device = device, program->first, error);
}

typedef struct {
    Arena *arena;
    const ProgramSpec *spec;
    Places *places;
    ParsedGraph *source;
    Options options;
    Gcd__Compile__Cache cache;
    Gcd__Request__KindCase draft;
    const Reply *reply;
} Reading;

static Gcd__Compile__Cache read_cache_setting(Arena *arena, bool is_trial) {
    const char *given = setting_variable("GCD_CACHE");
    if (given && !strcmp(given, "off"))
        return GCD__COMPILE__CACHE__OFF;
    if (given && strcmp(given, "on") != 0 && strcmp(given, "require") != 0)
        arena_fail(arena, ERROR_INVALID, "GCD_CACHE must be on, off or require, not '%.40s'",
                   given);
    return is_trial                             ? GCD__COMPILE__CACHE__READ_ONLY
           : given && !strcmp(given, "require") ? GCD__COMPILE__CACHE__REQUIRE
                                                : GCD__COMPILE__CACHE__USE;
}

static void read_spec(void *context) {
    Reading *r = context;
    Error error;
    r->options = r->spec->options;
    if (!r->options.target[0])
        r->options.target = r->spec->device->target;
    r->cache = read_cache_setting(r->arena, r->spec->is_trial);
    *r->source = graph_parse(r->arena, r->spec->text, r->spec->length);
    graph_validate(r->arena, r->source->graph);
    if (!places_find(r->places, r->spec->hints, &error))
        arena_raise(r->arena, &error);
}

Program *program_new(const ProgramSpec *spec, Error *error) {
    Program *program = calloc(1, sizeof *program);
    if (!program) {
        error_set(error, ERROR_MEMORY, "out of memory");
        return NULL;
    }
    program->device = spec->device;
    pthread_mutex_init(&program->lock, NULL);
    Reading reading = {&program->arena, spec, &program->places, &program->source};
    if (arena_try(&program->arena, read_spec, &reading, error)) {
        program->cache = reading.cache;
        program->first =
            new_variant((Fetch){program, NULL, &reading.options, NULL, &program->places}, error);
    } else {
        add_line(error, &program->source);
    }
    if (program->first)
        return program;
    program_free(program);
    return NULL;
}

void program_free(Program *program) {
    for (Variant *v = program->first, *next; v; v = next) {
        next = v->next;
        free_variant(program->device, v);
    }
    pthread_mutex_destroy(&program->lock);
    arena_free(&program->arena);
    free(program);
}

static void ask_for_draft(void *context) {
    Reading *r = context;
    read_spec(r);
    Request *request = compile_request(r->arena, r->draft, r->source->graph, &r->options, r->cache);
    r->reply = daemon_ask(r->arena, r->places, START_IF_ABSENT, request,
                          r->draft == GCD__REQUEST__KIND_DUMP   ? GCD__REPLY__KIND_TEXT
                          : r->draft == GCD__REQUEST__KIND_PLAN ? GCD__REPLY__KIND_COMPILED
                                                                : GCD__REPLY__KIND_INSPECTION);
}

const Reply *program_draft(Arena *arena, const ProgramSpec *spec, Gcd__Request__KindCase kind) {
    Reading reading = {arena, spec, NEW(arena, Places), NEW(arena, ParsedGraph), .draft = kind};
    Error error;
    if (arena_try(arena, ask_for_draft, &reading, &error))
        return reading.reply;
    add_line(&error, reading.source);
    arena_raise(arena, &error);
}
