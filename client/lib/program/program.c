#include "client/lib/program/program.h"

#include <stdlib.h>

#include "client/lib/program/fetch.h"
#include "common/log.h"

static const double RETRY_SECONDS = 60; /* before a forward variant is asked for again */

static Variant *new_variant(const Program *program, const Paths *paths, const Options *options,
                            const Needs *needs, Error *error) {
    VariantRequest request = {paths, program->source.graph, program->cache, options,
                              needs, program->first};
    Variant *v = fetch_variant(&request, program->device, error);
    if (!v)
        spec_add_line(&program->source, error);
    return v;
}

static bool load_stored(Program *program, const Options *options, const Gcd__Kernels *kernels,
                        Error *error) {
    Variant *last = NULL;
    for (size_t i = 0; i < kernels->n_variants; i++) {
        const Gcd__Kernels__Variant *stored = kernels->variants[i];
        if (stored->n_bounds != (last ? program->source.graph->n_symbols : 0) ||
            !stored->compiled.len)
            return error_set(error, ERROR_INVALID, "plan %zu does not fit the graph", i);
        Needs needs = {FORWARD, .bounds = stored->bounds};
        VariantRequest request = {.graph = program->source.graph,
                                  .options = options,
                                  .needs = last ? &needs : NULL,
                                  .first = program->first,
                                  .stored = stored->compiled};
        Variant *v = fetch_variant(&request, program->device, error);
        if (!v)
            return false;
        if (last)
            last->next = v;
        else
            program->first = v;
        last = v;
    }
    return true;
}

/* An export has the size classes that are worth having, so only a call that cannot run otherwise
 * looks for a daemon. */
static Variant *ask_beyond_stored(Program *program, const Variant *last, const Needs *needs,
                                  Error *error) {
    bool is_needed = needs->wide || needs->direction == BACKWARD;
    for (size_t i = 0; !is_needed && i < program->source.graph->n_inputs; i++)
        is_needed = program_plan(program, FORWARD)->inputs[i]->aligned &&
                    !tensor_is_aligned(&needs->inputs[i]);
    Paths paths;
    error_set(error, ERROR_UNSUPPORTED, "this size class was not exported");
    Variant *v = is_needed && paths_find(&paths, (PathHints){0}, error)
                     ? new_variant(program, &paths, last->options, needs, error)
                     : NULL;
    if (is_needed && !v)
        error_wrap(error, "%s needs kernels that were not exported",
                   needs->wide ? "a tensor of over 2^30 elements"
                               : "an input that is not aligned to 16 bytes");
    return v;
}

static bool has_lately_failed(Program *program, Error *error) {
    pthread_mutex_lock(&program->lock);
    bool has_failed = log_clock() < program->retry_at;
    if (has_failed)
        *error = program->failure;
    pthread_mutex_unlock(&program->lock);
    return has_failed;
}

/* Without its variant a forward call can still run uncompiled, and had better not wait each time. A
 * backward cannot, so it turns to a second daemon. */
static Variant *ask_for_variant(Program *program, const Variant *last, const Needs *needs,
                                Error *error) {
    if (program->is_stored)
        return ask_beyond_stored(program, last, needs, error);
    if (needs->direction == FORWARD && has_lately_failed(program, error))
        return NULL;
    Variant *v = new_variant(program, &program->paths, last->options, needs, error);
    Paths spare = program->paths;
    Error second = {0};
    if (!v && error->code != ERROR_INTERRUPTED && needs->direction == BACKWARD &&
        paths_choose_spare(&spare, &second))
        v = new_variant(program, &spare, last->options, needs, &second);
    if (second.code == ERROR_INTERRUPTED)
        *error = second;
    if (v || error->code == ERROR_INTERRUPTED)
        return v;
    error->code = error->code == ERROR_MEMORY ? ERROR_DAEMON : error->code; /* not the device's */
    pthread_mutex_lock(&program->lock);
    program->failure = *error;
    program->retry_at = log_clock() + RETRY_SECONDS;
    pthread_mutex_unlock(&program->lock);
    return NULL;
}

/* No lock is held meanwhile: a wait for it could not be interrupted, and in a forked child would
 * never end. Threads may so ask at once, and the daemon joins their requests. */
Variant *program_next_variant(Program *program, Variant *last, const Needs *needs, Error *error) {
    if (last->next)
        return last->next;
    Variant *v = ask_for_variant(program, last, needs, error), *none = NULL;
    if (v && !atomic_compare_exchange_strong(&last->next, &none, v))
        variant_free(v, program->device);
    return v ? last->next : NULL;
}

bool program_load(Program *program, Device *device, Error *error) {
    program->device = device;
    return variant_load(program->first, device, error);
}

Program *program_new(const ProgramSpec *spec, Error *error) {
    Program *program = calloc(1, sizeof *program);
    if (!program) {
        error_set(error, ERROR_MEMORY, "out of memory");
        return NULL;
    }
    program->device = spec->device;
    pthread_mutex_init(&program->lock, NULL);
    CheckedSpec checked;
    bool done = spec_check(&program->arena, spec, &checked, error);
    if (done) {
        program->source = checked.source;
        program->paths = checked.paths;
        program->cache = checked.cache;
        program->is_stored = spec->stored;
        if (spec->stored)
            done = load_stored(program, &checked.options, spec->stored, error);
        else
            program->first = new_variant(program, &program->paths, &checked.options, NULL, error);
    }
    if (done && program->first)
        return program;
    program_free(program);
    return NULL;
}

void program_free(Program *program) {
    for (Variant *v = program->first, *next; v; v = next) {
        next = v->next;
        variant_free(v, program->device);
    }
    pthread_mutex_destroy(&program->lock);
    arena_free(&program->arena);
    free(program);
}
