/* Compiling and loading a program's variants. */
#include "client/lib/program.h"

#include <stdlib.h>

#include "client/lib/daemon.h"
#include "common/log.h"
#include "common/plan.h"

typedef struct {
    Program *program;
    Variant *variant;
    const Options *base;
    const bool *unaligned; /* by input, or NULL */
    bool wide;
} Fetch;

static Request *compile_request(Arena *arena, Gcd__Request__KindCase kind, Graph *graph,
                                Options *options) {
    Request *request = MESSAGE(arena, request);
    request->kind_case = kind;
    request->compile = MESSAGE(arena, compile);
    request->compile->graph = graph;
    request->compile->options = options;
    return request;
}

/* The daemon names a call by its position, and people know it by its line. */
static void add_line(Error *error, const ParsedGraph *source) {
    if (source->graph && error->call >= 0 && (size_t)error->call < source->graph->n_calls)
        error_wrap(error, "line %d", source->lines[error->call]);
}

static void bind(Variant *v, Size size, Binding place) {
    const Plan *plan = v->artifact->forward;
    const SizeExpr *e = size_is_constant(size) ? NULL : plan->exprs[size_entry(size)];
    if (e && e->op == GCD__SIZE_EXPR__OP__SYMBOL && v->bindings[e->a].kind < place.kind)
        v->bindings[e->a] = place;
}

static void bind_symbols(Variant *v) {
    const Plan *plan = v->artifact->forward;
    v->bindings = NEW_ARRAY(&v->arena, Binding, plan->n_symbols);
    for (size_t i = 0; i < plan->n_inputs; i++) {
        const Input *input = plan->inputs[i]->input;
        if (input->kind_case == GCD__INPUT__KIND_SCALAR)
            bind(v, input->scalar, (Binding){IN_SCALAR, i});
        for (size_t d = 0;
             input->kind_case == GCD__INPUT__KIND_TENSOR && d < input->tensor->n_sizes; d++) {
            bind(v, input->tensor->sizes[d], (Binding){IN_SIZE, i, d});
            bind(v, input->tensor->strides[d], (Binding){IN_STRIDE, i, d});
        }
    }
    for (size_t s = 0; s < plan->n_symbols; s++)
        if (!v->bindings[s].kind && plan->symbols[s]->min != plan->symbols[s]->max)
            arena_fail(
                &v->arena, ERROR_INVALID,
                "symbol %zu is no input's size, stride or value, so a call cannot give it one", s);
}

static Options *widen_options(Arena *arena, const Fetch *f) {
    Options *options = arena_copy(arena, f->base, sizeof *f->base);
    options->target = arena_format(arena, "%s", f->base->target);
    options->wide_index |= f->wide;
    options->n_skips = options->n_unaligned = 0;
    for (size_t i = 0; i < f->base->n_skips; i++) {
        Gcd__Skip *skip = arena_copy(arena, f->base->skips[i], sizeof *skip);
        skip->pass = arena_format(arena, "%s", skip->pass);
        ADD(arena, options, skips, skip);
    }
    for (size_t i = 0, old = 0; i < f->program->source.graph->n_inputs; i++) {
        bool was = old < f->base->n_unaligned && f->base->unaligned[old] == i;
        old += was;
        if (was || (f->unaligned && f->unaligned[i]))
            ADD(arena, options, unaligned, (uint32_t)i);
    }
    return options;
}

static void fetch(void *context) {
    const Fetch *f = context;
    Variant *v = f->variant;
    Arena *arena = &v->arena;
    Options *options = widen_options(arena, f);
    Graph *graph = f->program->source.graph;
    v->options = options;
    v->compiled = daemon_ask(arena, &f->program->places, START_IF_ABSENT,
                             compile_request(arena, GCD__REQUEST__KIND_COMPILE, graph, options),
                             GCD__REPLY__KIND_COMPILED)
                      ->compiled;
    v->artifact = UNPACK(arena, artifact, v->compiled->artifact);
    wire_require_known_fields(arena, &v->artifact->base);
    plan_validate(arena, v->artifact);
    const Plan *plan = v->artifact->forward;
    if (v->compiled->n_binaries != v->artifact->n_kernels || plan->n_inputs != graph->n_inputs ||
        plan->n_outputs != graph->n_outputs)
        arena_fail(arena, ERROR_DAEMON, "the daemon's reply does not fit the graph");
    bind_symbols(v);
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

Variant *program_next_variant(Program *program, Variant *last, const bool *unaligned, bool wide,
                              Error *error) {
    if (last->next)
        return last->next;
    pthread_mutex_lock(&program->lock);
    if (!last->next)
        last->next = new_variant((Fetch){program, NULL, last->options, unaligned, wide}, error);
    pthread_mutex_unlock(&program->lock);
    return last->next;
}

typedef struct {
    Arena *arena;
    const ProgramSpec *spec;
    Places *places;
    ParsedGraph *source;
    Options options;
    const char *dump;
} Reading;

static void read_spec(void *context) {
    Reading *r = context;
    Error error;
    r->options = r->spec->options;
    if (!r->options.target[0])
        r->options.target = r->spec->device->target;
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
    if (arena_try(&program->arena, read_spec, &reading, error))
        program->first = new_variant((Fetch){program, NULL, &reading.options}, error);
    else
        add_line(error, &program->source);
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

static void ask_for_dump(void *context) {
    Reading *r = context;
    read_spec(r);
    Request *request =
        compile_request(r->arena, GCD__REQUEST__KIND_DUMP, r->source->graph, &r->options);
    r->dump =
        daemon_ask(r->arena, r->places, START_IF_ABSENT, request, GCD__REPLY__KIND_TEXT)->text;
}

const char *program_dump(Arena *arena, const ProgramSpec *spec) {
    Reading reading = {arena, spec, NEW(arena, Places), NEW(arena, ParsedGraph)};
    Error error;
    if (arena_try(arena, ask_for_dump, &reading, &error))
        return reading.dump;
    add_line(&error, reading.source);
    arena_raise(arena, &error);
}
