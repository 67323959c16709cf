#include "daemon/compiler/session.h"

#include <string.h>

const char *session_tally_name(int tally) {
#define X(id, name) name,
    static const char *const names[TALLIES] = {PASSES(X) NULL, "pre_grad", "post_grad", "fusion"};
#undef X
    return names[tally];
}

static void check_skip(const Session *session, const Gcd__Skip *skip) {
    Text known = text_new(session->arena);
    for (int tally = 0; tally < TALLIES; tally++) {
        const char *name = session_tally_name(tally);
        if (name && !strcmp(name, skip->pass))
            return;
        text_add(&known, name ? " %s" : "%s", name ? name : "; and the subsystems:");
    }
    arena_fail(session->arena, ERROR_INVALID, "unknown pass to skip; the passes are:%s",
               known.data);
}

/* A symbol keeps two values at least, so that it stays one. */
static Symbol *bound_symbol(const Session *session, size_t number) {
    Symbol *symbol = arena_copy(session->arena, session->graph->symbols[number], sizeof *symbol);
    int64_t bound = number < session->options->n_bounds ? session->options->bounds[number] : 0;
    if (bound > 0 && bound < symbol->max && symbol->min < symbol->max)
        symbol->max = bound > symbol->min ? bound : symbol->min + 1;
    return symbol;
}

Session *session_new(Arena *arena, const Graph *graph, const Options *options) {
    Error error;
    Session *session = NEW(arena, Session);
    *session = (Session){arena,   graph,
                         options, target_named(options->target, &error),
                         {arena}, NEW_ARRAY(arena, Symbol *, graph->n_symbols)};
    if (!session->target)
        arena_raise(arena, &error);
    for (size_t i = 0; i < options->n_skips; i++)
        check_skip(session, options->skips[i]);
    for (size_t i = 0; i < graph->n_symbols; i++)
        session->symbols[i] = bound_symbol(session, i);
    return session;
}

static bool count(Session *session, int which, Pass pass, int call) {
    Tally *tally = &session->tallies[which];
    uint32_t number = tally->applications++;
    for (size_t i = 0; i < session->options->n_skips; i++) {
        const Gcd__Skip *skip = session->options->skips[i];
        if (skip->first > number || number > skip->last ||
            strcmp(skip->pass, session_tally_name(which)) != 0)
            continue;
        if (!tally->skipped_pass)
            *tally = (Tally){tally->applications, session_tally_name(pass), call};
        return false;
    }
    return true;
}

bool session_applies(Session *session, Pass pass, int call) {
    bool in_pass = count(session, pass, pass, call);
    return (session->subsystem == NO_SUBSYSTEM || count(session, session->subsystem, pass, call)) &&
           in_pass;
}
