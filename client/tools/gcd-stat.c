/* gcd-stat: what is in the cache, and how much it has helped. */
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "client/lib/daemon.h"
#include "common/cli.h"

static const Usage usage = {
    "gcd-stat",
    "usage: gcd-stat [--json] [list]\n"
    "       gcd-stat show KEY\n"
    "Reports on the compile cache. It starts a daemon if none runs, and changes nothing.\n"
    "\n"
    "  (no command)   the counters, the hit rate and the time saved\n"
    "  list           the cached graphs, most recently used first\n"
    "  show KEY       one graph with its plan and CUDA source; the start of a key will do\n"
    "  --json         print JSON\n",
};

static const char AOT_PREFIX[] = "via_aot_";

typedef struct {
    Arena arena;
    Places places;
    const char *command, *key;
    bool json;
} Query;

static Reply *ask(Query *q, const Request *request, Gcd__Reply__KindCase expected) {
    return daemon_ask(&q->arena, &q->places, START_IF_ABSENT, request, expected);
}

static void print_json(Query *q, json_t *value) {
    bool printed = value && json_dumpf(value, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(9)) == 0;
    json_decref(value);
    if (!printed || putchar('\n') == EOF)
        arena_fail(&q->arena, ERROR_SYSTEM, "cannot write the JSON");
}

static const char *readable_bytes(Arena *arena, double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        bytes /= 1024;
    return arena_format(arena, "%.*f %s", unit > 0, bytes, units[unit]);
}

static int64_t count_of(const Gcd__Stats *stats, const char *name) {
    for (size_t i = 0; i < stats->n_counters; i++)
        if (!strcmp(stats->counters[i]->name, name))
            return stats->counters[i]->value;
    return 0;
}

static double seconds_saved(const Gcd__Stats *stats) {
    return (double)count_of(stats, "microseconds_saved") / 1e6;
}

static const char *aot_reason(const Gcd__Counter *counter) {
    size_t length = strlen(AOT_PREFIX);
    return strncmp(counter->name, AOT_PREFIX, length) ? NULL : counter->name + length;
}

static json_t *stats_json(const Gcd__Stats *stats) {
    json_t *object = json_object(), *reasons = json_object();
    for (size_t i = 0; i < stats->n_counters; i++) {
        const Gcd__Counter *counter = stats->counters[i];
        if (aot_reason(counter))
            json_object_set_new(reasons, aot_reason(counter), json_integer(counter->value));
        else if (strcmp(counter->name, "microseconds_saved") != 0)
            json_object_set_new(object, counter->name, json_integer(counter->value));
    }
    json_object_set_new(object, "seconds_saved", json_real(seconds_saved(stats)));
    json_object_set_new(object, "via_aot", reasons);
    json_object_set_new(object, "cache", json_string(stats->cache_path));
    json_object_set_new(object, "version", json_string(stats->version));
    json_object_set_new(object, "nvrtc", json_string(stats->nvrtc));
    json_object_set_new(object, "pid", json_integer(stats->pid));
    return object;
}

static void print_summary(Query *q, const Gcd__Stats *stats) {
    static const char *const outcomes[] = {"hits", "joined", "misses", "failures"};
    int64_t requests = count_of(stats, "requests");
    int64_t spared = count_of(stats, "hits") + count_of(stats, "joined");
    printf("cache       %s\n", stats->cache_path);
    printf("daemon      gcdd %s, NVRTC %s, pid %u\n", stats->version, stats->nvrtc, stats->pid);
    printf("entries     %" PRId64 " (%s)\n", count_of(stats, "entries"),
           readable_bytes(&q->arena, (double)count_of(stats, "bytes")));
    printf("requests    %" PRId64 "\n", requests);
    for (size_t i = 0; i < COUNT_OF(outcomes); i++)
        printf("  %-9s %" PRId64 "\n", outcomes[i], count_of(stats, outcomes[i]));
    printf("hit rate    %.1f%%\n", requests ? 100.0 * (double)spared / (double)requests : 0);
    printf("kernels     %" PRId64 " compiled, %" PRId64 " reused\n",
           count_of(stats, "kernels_compiled"), count_of(stats, "kernels_reused"));
    printf("time saved  %.2f s\n", seconds_saved(stats));
    for (size_t i = 0; i < stats->n_counters; i++)
        if (aot_reason(stats->counters[i]) && stats->counters[i]->value)
            printf("via AOT     %" PRId64 " (%s)\n", stats->counters[i]->value,
                   aot_reason(stats->counters[i]));
}

static json_t *entries_json(const Gcd__Entries *list) {
    json_t *array = json_array();
    for (size_t i = 0; i < list->n_entries; i++) {
        const Gcd__Entry *e = list->entries[i];
        json_array_append_new(array,
                              json_pack("{ss ss sI sI sI sI sf sI}", "key", e->key, "target",
                                        e->target, "nodes", (json_int_t)e->calls, "kernels",
                                        (json_int_t)e->kernels, "bytes", (json_int_t)e->bytes,
                                        "hits", (json_int_t)e->hits, "compile_seconds",
                                        e->compile_seconds, "last_used", (json_int_t)e->last_used));
    }
    return array;
}

static void print_entries(Query *q, const Gcd__Entries *list) {
    printf("%-12s  %-6s  %6s  %7s  %10s  %5s  %9s  %s\n", "key", "target", "nodes", "kernels",
           "size", "hits", "compile", "last used");
    for (size_t i = 0; i < list->n_entries; i++) {
        const Gcd__Entry *e = list->entries[i];
        char when[32] = "";
        struct tm local;
        if (localtime_r(&(time_t){e->last_used}, &local))
            strftime(when, sizeof when, "%Y-%m-%d %H:%M", &local);
        printf("%-12.12s  %-6s  %6u  %7u  %10s  %5" PRIu64 "  %7.2f s  %s\n", e->key, e->target,
               e->calls, e->kernels, readable_bytes(&q->arena, (double)e->bytes), e->hits,
               e->compile_seconds, when);
    }
}

static void report(void *context) {
    Query *q = context;
    if (q->key) {
        Request *request = daemon_request(&q->arena, GCD__REQUEST__KIND_SHOW);
        request->show = (char *)q->key;
        fputs(ask(q, request, GCD__REPLY__KIND_TEXT)->text, stdout);
    } else if (q->command) {
        Reply *reply =
            ask(q, daemon_request(&q->arena, GCD__REQUEST__KIND_LIST), GCD__REPLY__KIND_ENTRIES);
        q->json ? print_json(q, entries_json(reply->entries)) : print_entries(q, reply->entries);
    } else {
        Reply *reply =
            ask(q, daemon_request(&q->arena, GCD__REQUEST__KIND_STATS), GCD__REPLY__KIND_STATS);
        q->json ? print_json(q, stats_json(reply->stats)) : print_summary(q, reply->stats);
    }
}

int main(int argc, char **argv) {
    static const struct option options[] = {{"json", no_argument, NULL, 'j'}, CLI_STANDARD_OPTIONS};
    static Query q;
    while (cli_next(&usage, argc, argv, options) != -1)
        q.json = true;
    q.command = optind < argc ? argv[optind++] : NULL;
    if (q.command && !strcmp(q.command, "show")) {
        if (optind == argc || q.json)
            cli_misuse(&usage, "show takes a key, and has no JSON form");
        q.key = argv[optind++];
    } else if (q.command && strcmp(q.command, "list") != 0) {
        cli_misuse(&usage, "unknown command '%s'", q.command);
    }
    if (optind < argc)
        cli_misuse(&usage, "unexpected argument '%s'", argv[optind]);

    Error error;
    bool done =
        places_find(&q.places, (PlaceHints){0}, &error) && arena_try(&q.arena, report, &q, &error);
    arena_free(&q.arena);
    return done ? EXIT_SUCCESS : cli_fail(&usage, error.message);
}
