/* gcd-stat: what is in the cache, and how much it has helped. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "client/lib/daemon/ask.h"
#include "client/tools/figures.h"
#include "common/cli.h"
#include "common/printable.h"
#include "common/settings.h"

static const Usage usage = {
    "gcd-stat",
    "usage: gcd-stat [OPTION]... [COMMAND]\n"
    "Reports on the compile cache.\n"
    "It starts a daemon if none runs, and changes nothing.\n"
    "A shared daemon shows each user only the entries that this user has requested.\n"
    "\n"
    "Commands:\n"
    "  (no command)   the counters, the hit rates and the time saved\n"
    "  list           the cached graphs, most recently used first\n"
    "  show KEY       one graph with its plan and CUDA source; the start of a key will do\n"
    "  why [KEY]      why your latest miss, or that graph, was compiled: it was new, evicted\n"
    "                 or damaged, or the compiler changed. Without a key, also why graphs\n"
    "                 left the direct route, and which ops were left to PyTorch\n"
    "  settings       the daemon's settings, and where each came from\n"
    "\n"
    "Options:\n"
    "  --json         print JSON; not for show and why\n"
    "  --prometheus   print the counters in Prometheus's text format\n"
    "  --watch[=S]    report again every S seconds (default: 2)\n",

    "  Every client of gcd reads these.\n"
    "  GCD_SOCKET       the socket of the daemon to ask\n"
    "  GCD_CACHE_DIR    the cache of the daemon to ask. With neither of the two, a daemon at\n"
    "                   /run/gcd/gcd.sock comes first\n"
    "  GCD_AUTOSTART    with 0, no daemon is started\n"
    "  GCD_TIMEOUT      seconds to wait for a reply (default: 600)\n"
    "  GCD_DAEMON_USER  a user whose daemon is trusted, besides yourself and root\n"
    "  GCD_JOB          a label under which this process's requests are counted\n",
};

typedef struct Query Query;
struct Query {
    Arena arena;
    Paths paths;
    void (*report)(Query *q);
    const char *key;
    bool json, prometheus;
    unsigned watch_seconds;
};

static Reply *ask(Query *q, const Request *request, Gcd__Reply__KindCase expected) {
    return daemon_ask(&q->arena, &q->paths, START_IF_ABSENT, request, expected);
}

static void print_json(Query *q, json_t *value) {
    bool printed = value && json_dumpf(value, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(9)) == 0;
    json_decref(value);
    if (!printed && !ferror(stdout))
        arena_fail(&q->arena, ERROR_MEMORY, "out of memory");
    putchar('\n');
}

static const Gcd__Stats *ask_for_stats(Query *q) {
    return ask(q, daemon_request(&q->arena, GCD__REQUEST__KIND_STATS), GCD__REPLY__KIND_STATS)
        ->stats;
}

static void report_figures(Query *q) {
    const Gcd__Stats *stats = ask_for_stats(q);
    if (q->json)
        print_json(q, figures_json(&q->arena, stats));
    else if (q->prometheus)
        figures_print_prometheus(stats);
    else
        figures_print(&q->arena, stats);
}

static json_t *settings_json(Arena *arena, const Gcd__Stats *stats) {
    json_t *object = json_object();
    for (size_t i = 0; i < stats->n_settings; i++) {
        const Gcd__Setting *s = stats->settings[i];
        json_object_set_new(
            object, s->name,
            json_pack("{ss ss}", "value", figures_utf8(arena, s->value), "origin", s->origin));
    }
    return object;
}

static void report_settings(Query *q) {
    const Gcd__Stats *stats = ask_for_stats(q);
    if (q->json)
        print_json(q, settings_json(&q->arena, stats));
    for (size_t i = 0; i < stats->n_settings && !q->json; i++) {
        const Gcd__Setting *s = stats->settings[i];
        printf("%-20s %s (%s)\n", s->name, *s->value ? make_printable(s->value) : "none",
               s->origin);
    }
}

static json_t *entries_json(Arena *arena, const Gcd__Entries *list) {
    json_t *array = json_array();
    for (size_t i = 0; i < list->n_entries; i++) {
        const Gcd__Entry *e = list->entries[i];
        json_array_append_new(
            array, json_pack("{ss ss sI sI sI sI sf sI}", "key", figures_utf8(arena, e->key),
                             "target", figures_utf8(arena, e->target), "nodes",
                             (json_int_t)e->calls, "kernels", (json_int_t)e->kernels, "bytes",
                             (json_int_t)e->bytes, "hits", (json_int_t)e->hits, "compile_seconds",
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
        printf("%-12.12s  %-6s  %6u  %7u  %10s  %5" PRIu64 "  %7.2f s  %s\n",
               make_printable(e->key), make_printable(e->target), e->calls, e->kernels,
               setting_readable_bytes(&q->arena, (double)e->bytes), e->hits, e->compile_seconds,
               when);
    }
}

static void report_entries(Query *q) {
    Reply *reply =
        ask(q, daemon_request(&q->arena, GCD__REQUEST__KIND_LIST), GCD__REPLY__KIND_ENTRIES);
    q->json ? print_json(q, entries_json(&q->arena, reply->entries))
            : print_entries(q, reply->entries);
}

static void print_text(Query *q, Gcd__Request__KindCase kind) {
    Request *request = daemon_request(&q->arena, kind);
    request->show = (char *)q->key;
    fputs(make_printable(ask(q, request, GCD__REPLY__KIND_TEXT)->text), stdout);
}

static void report_entry(Query *q) {
    print_text(q, GCD__REQUEST__KIND_SHOW);
}

static void report_miss(Query *q) {
    print_text(q, GCD__REQUEST__KIND_WHY);
}

static void read_command(Query *q, int argc, char **argv) {
    static const struct {
        const char *name;
        void (*report)(Query *q);
        bool takes_key; /* and then has no JSON form */
    } commands[] = {{"list", report_entries},
                    {"settings", report_settings},
                    {"show", report_entry, true},
                    {"why", report_miss, true}};
    const char *name = argv[optind++];
    size_t i = 0;
    while (strcmp(commands[i].name, name) != 0)
        if (++i == COUNT_OF(commands))
            cli_misuse(&usage, "unknown command '%s'", name);
    q->report = commands[i].report;
    if (q->report == report_entry && optind == argc)
        cli_misuse(&usage, "show takes a key");
    if (q->prometheus || (q->json && commands[i].takes_key))
        cli_misuse(&usage, "%s has no %s form", name, q->prometheus ? "Prometheus" : "JSON");
    q->key = commands[i].takes_key && optind < argc ? argv[optind++] : "";
}

static void read_flags(Query *q, int argc, char **argv) {
    static const struct option options[] = {{"json", no_argument, NULL, 'j'},
                                            {"prometheus", no_argument, NULL, 'p'},
                                            {"watch", optional_argument, NULL, 'w'},
                                            CLI_STANDARD_OPTIONS};
    for (int flag; (flag = cli_next(&usage, argc, argv, options)) != -1;) {
        q->json |= flag == 'j';
        q->prometheus |= flag == 'p';
        if (flag == 'w')
            q->watch_seconds =
                optarg ? (unsigned)cli_integer(&usage, "--watch", optarg, 1, 86400) : 2;
    }
    if (q->json && q->prometheus)
        cli_misuse(&usage, "--json and --prometheus exclude each other");
    q->report = report_figures;
    if (optind < argc)
        read_command(q, argc, argv);
    if (optind < argc)
        cli_misuse(&usage, "unexpected argument '%s'", argv[optind]);
}

static void report(void *context) {
    static const char clear_screen[] = "\033[H\033[2J";
    Query *q = context;
    Error error;
    if (q->watch_seconds && isatty(STDOUT_FILENO))
        fputs(clear_screen, stdout);
    q->report(q);
    if (!cli_flush(&error))
        arena_raise(&q->arena, &error);
}

int main(int argc, char **argv) {
    static Query q;
    read_flags(&q, argc, argv);
    Error error;
    bool done = paths_find(&q.paths, (PathHints){0}, &error);
    while (done && (done = arena_try(&q.arena, report, &q, &error)) && q.watch_seconds) {
        arena_free(&q.arena);
        sleep(q.watch_seconds);
    }
    arena_free(&q.arena);
    return done ? EXIT_SUCCESS : cli_fail(&usage, error.message);
}
