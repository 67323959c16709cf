#include "client/lib/program/spec.h"

#include <string.h>

#include "client/lib/daemon/ask.h"
#include "common/settings.h"

void spec_add_line(const ParsedGraph *source, Error *error) {
    if (source->graph && error->call >= 0 && (size_t)error->call < source->graph->n_calls)
        error_wrap(error, "line %d", source->lines[error->call]);
}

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

typedef struct {
    Arena *arena;
    const ProgramSpec *spec;
    CheckedSpec *checked;
} Check;

static void check(void *context) {
    const Check *c = context;
    CheckedSpec *checked = c->checked;
    Error error;
    if (!checked->options.target[0])
        checked->options.target = c->spec->device->target;
    checked->cache = read_cache_setting(c->arena, c->spec->is_trial);
    checked->source = graph_parse(c->arena, c->spec->text, c->spec->length);
    graph_validate(c->arena, checked->source.graph);
    if (!c->spec->stored && !paths_find(&checked->paths, c->spec->hints, &error))
        arena_raise(c->arena, &error);
}

bool spec_check(Arena *arena, const ProgramSpec *spec, CheckedSpec *checked, Error *error) {
    *checked = (CheckedSpec){.options = spec->options};
    if (arena_try(arena, check, &(Check){arena, spec, checked}, error))
        return true;
    spec_add_line(&checked->source, error);
    return false;
}

typedef struct {
    Arena *arena;
    CheckedSpec *spec;
    Gcd__Request__KindCase kind;
    const Reply *reply;
} DryRun;

static void ask_for_dry_run(void *context) {
    DryRun *d = context;
    CheckedSpec *spec = d->spec;
    Request *request =
        daemon_graph_request(d->arena, d->kind, spec->source.graph, &spec->options, spec->cache);
    d->reply = daemon_ask(d->arena, &spec->paths, START_IF_ABSENT, request,
                          d->kind == GCD__REQUEST__KIND_DUMP   ? GCD__REPLY__KIND_TEXT
                          : d->kind == GCD__REQUEST__KIND_PLAN ? GCD__REPLY__KIND_COMPILED
                                                               : GCD__REPLY__KIND_INSPECTION);
}

const Reply *spec_dry_run(Arena *arena, const ProgramSpec *spec, Gcd__Request__KindCase kind) {
    DryRun d = {arena, NEW(arena, CheckedSpec), kind};
    Error error;
    if (!spec_check(arena, spec, d.spec, &error))
        arena_raise(arena, &error);
    if (arena_try(arena, ask_for_dry_run, &d, &error))
        return d.reply;
    spec_add_line(&d.spec->source, &error);
    arena_raise(arena, &error);
}
