#include "client/tools/figures.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/departures.h"
#include "common/graph/graph.h"
#include "common/printable.h"
#include "common/settings.h"

static const char TIME_SAVED[] = "microseconds_saved";
static const char TRACING_SAVED[] = "restore_microseconds_saved";
static const char *const outcomes[] = {"hits", "joined", "misses", "failures"};

static int64_t count_of(const Gcd__Stats *stats, const char *name) {
    for (size_t i = 0; i < stats->n_counters; i++)
        if (!strcmp(stats->counters[i]->name, name))
            return stats->counters[i]->value;
    return 0;
}

static double seconds_of(const Gcd__Stats *stats, const char *name) {
    return (double)count_of(stats, name) / 1e6;
}

/* Such a counter is shown in seconds, under another name. */
static bool is_time(const Gcd__Counter *counter) {
    return !strcmp(counter->name, TIME_SAVED) || !strcmp(counter->name, TRACING_SAVED);
}

static const char *aot_reason(const Gcd__Counter *counter) {
    size_t length = strlen(DEPARTURE_PREFIX);
    return strncmp(counter->name, DEPARTURE_PREFIX, length) ? NULL : counter->name + length;
}

static int64_t job_outcome(const Gcd__Job *job, size_t outcome) {
    return (int64_t[]){job->hits, job->joined, job->misses, job->failures}[outcome];
}

static int64_t job_requests(const Gcd__Job *job) {
    return job->hits + job->joined + job->misses + job->failures;
}

static double rate(int64_t spared, int64_t requests) {
    return requests ? (double)spared / (double)requests : 0;
}

static double job_hit_rate(const Gcd__Job *job) {
    return rate(job->hits + job->joined, job_requests(job));
}

/* For people */

/* A line that shows only if one of its counts is not 0. Each part is a counter and its word. */
static void print_if_any(const Gcd__Stats *stats, const char *heading, const char *const *parts) {
    const char *lead = heading;
    for (; *parts; parts += 2) {
        if (count_of(stats, parts[0])) {
            printf("%s%" PRId64 " %s", lead, count_of(stats, parts[0]), parts[1]);
            lead = ", ";
        }
    }
    if (lead != heading)
        putchar('\n');
}

/* A request that was rerouted got an error, but its graph was compiled in another way. */
static void print_outcomes(const Gcd__Stats *stats) {
    int64_t rerouted = count_of(stats, "rerouted");
    for (size_t i = 0; i < COUNT_OF(outcomes); i++)
        printf("  %-9s %" PRId64 "\n", outcomes[i],
               count_of(stats, outcomes[i]) - (strcmp(outcomes[i], "failures") ? 0 : rerouted));
    if (rerouted)
        printf("  rerouted  %" PRId64 "\n", rerouted);
}

void figures_print(Arena *arena, const Gcd__Stats *stats) {
    enum { MOST_JOBS = 10 };
    int64_t requests = count_of(stats, "requests");
    printf("cache       %s\n", make_printable(stats->cache_path));
    if (*stats->trouble)
        printf("trouble     %s\n", make_printable(stats->trouble));
    printf("daemon      gcdd %s, NVRTC %s, pid %u\n", stats->version, stats->nvrtc, stats->pid);
    printf("entries     %" PRId64 " (%s)\n", count_of(stats, "entries"),
           setting_readable_bytes(arena, (double)count_of(stats, "bytes")));
    printf("on disk     %s of %s\n",
           setting_readable_bytes(arena, (double)count_of(stats, "disk_bytes")),
           setting_readable_bytes(arena, (double)count_of(stats, "max_bytes")));
    printf("requests    %" PRId64 "\n", requests);
    print_outcomes(stats);
    printf("hit rate    %.1f%%\n",
           100 * rate(count_of(stats, "hits") + count_of(stats, "joined"), requests));
    printf("kernels     %" PRId64 " compiled, %" PRId64 " reused\n",
           count_of(stats, "kernels_compiled"), count_of(stats, "kernels_reused"));
    printf("time saved  %.2f s\n", seconds_of(stats, TIME_SAVED));
    if (count_of(stats, "frames_restored"))
        printf("frames      %" PRId64 " restored, which saved %.2f s more\n",
               count_of(stats, "frames_restored"), seconds_of(stats, TRACING_SAVED));
    print_if_any(stats, "lost        ",
                 (const char *[]){"evictions", "evicted", "damaged", "damaged", "uncached",
                                  "not stored", "rebuilds", "databases rebuilt", NULL});
    print_if_any(
        stats, "turned away ",
        (const char *[]){"refusals", "past a limit", "quarantined", "in quarantine", NULL});
    print_if_any(stats, "remote      ",
                 (const char *[]){"remote_hits", "hits", "remote_stores", "stored",
                                  "remote_rejected", "rejected", "remote_errors", "errors", NULL});
    for (size_t i = 0; i < stats->n_counters; i++)
        if (aot_reason(stats->counters[i]) && stats->counters[i]->value)
            printf("via AOT     %" PRId64 " (%s)\n", stats->counters[i]->value,
                   aot_reason(stats->counters[i]));
    for (size_t i = 0; i < stats->n_jobs && i < MOST_JOBS; i++)
        printf("job         %s: %.1f%% of %" PRId64 "\n", make_printable(stats->jobs[i]->name),
               100 * job_hit_rate(stats->jobs[i]), job_requests(stats->jobs[i]));
}

/* JSON */

/* Jansson is the judge of what is a character. 0 if none starts here. */
static size_t character_length(const char *at) {
    enum { LONGEST = 4 };
    for (size_t length = 1; length <= LONGEST && at[length - 1]; length++) {
        json_t *character = json_stringn(at, length);
        bool is_one = character;
        json_decref(character);
        if (is_one)
            return length;
    }
    return 0;
}

const char *figures_utf8(Arena *arena, const char *bytes) {
    Text text = text_new(arena);
    for (size_t length; *bytes; bytes += length ? length : 1)
        if ((length = character_length(bytes)))
            text_add(&text, "%.*s", (int)length, bytes);
        else
            text_put(&text, "\uFFFD");
    return text.data;
}

static json_t *jobs_json(Arena *arena, const Gcd__Stats *stats) {
    json_t *jobs = json_object();
    for (size_t i = 0; i < stats->n_jobs; i++) {
        const Gcd__Job *job = stats->jobs[i];
        json_t *object = json_pack("{sI sf}", "requests", (json_int_t)job_requests(job), "hit_rate",
                                   job_hit_rate(job));
        for (size_t outcome = 0; outcome < COUNT_OF(outcomes); outcome++)
            json_object_set_new(object, outcomes[outcome], json_integer(job_outcome(job, outcome)));
        json_object_set_new(jobs, figures_utf8(arena, job->name), object);
    }
    return jobs;
}

json_t *figures_json(Arena *arena, const Gcd__Stats *stats) {
    json_t *object = json_object(), *reasons = json_object();
    for (size_t i = 0; i < stats->n_counters; i++) {
        const Gcd__Counter *counter = stats->counters[i];
        if (aot_reason(counter))
            json_object_set_new(reasons, aot_reason(counter), json_integer(counter->value));
        else if (!is_time(counter))
            json_object_set_new(object, counter->name, json_integer(counter->value));
    }
    json_object_set_new(object, "seconds_saved", json_real(seconds_of(stats, TIME_SAVED)));
    json_object_set_new(object, "restore_seconds_saved",
                        json_real(seconds_of(stats, TRACING_SAVED)));
    json_object_set_new(object, "via_aot", reasons);
    json_object_set_new(object, "jobs", jobs_json(arena, stats));
    json_object_set_new(object, "trouble",
                        *stats->trouble ? json_string(figures_utf8(arena, stats->trouble))
                                        : json_null());
    json_object_set_new(object, "cache", json_string(figures_utf8(arena, stats->cache_path)));
    json_object_set_new(object, "version", json_string(stats->version));
    json_object_set_new(object, "nvrtc", json_string(stats->nvrtc));
    json_object_set_new(object, "pid", json_integer(stats->pid));
    return object;
}

/* Prometheus's text format. Every label is a word, so none needs escaping. */

static bool is_gauge(const char *name) {
    static const char *const gauges[] = {"entries",     "bytes",       "disk_bytes", "max_bytes",
                                         "quarantined", "connections", "queued"};
    for (size_t i = 0; i < COUNT_OF(gauges); i++)
        if (!strcmp(name, gauges[i]))
            return true;
    return false;
}

void figures_print_prometheus(const Gcd__Stats *stats) {
    for (size_t i = 0; i < stats->n_counters; i++) {
        const Gcd__Counter *counter = stats->counters[i];
        const char *suffix = is_gauge(counter->name) ? "" : "_total";
        if (!aot_reason(counter) && !is_time(counter))
            printf("# TYPE gcd_%s%s %s\ngcd_%s%s %" PRId64 "\n", counter->name, suffix,
                   *suffix ? "counter" : "gauge", counter->name, suffix, counter->value);
    }
    printf("# TYPE gcd_saved_seconds_total counter\ngcd_saved_seconds_total %.6f\n",
           seconds_of(stats, TIME_SAVED));
    printf("# TYPE gcd_restore_saved_seconds_total counter\ngcd_restore_saved_seconds_total %.6f\n",
           seconds_of(stats, TRACING_SAVED));
    printf("# TYPE gcd_cache_writable gauge\ngcd_cache_writable %d\n", !*stats->trouble);
    puts("# TYPE gcd_via_aot_total counter");
    for (size_t i = 0; i < stats->n_counters; i++)
        if (aot_reason(stats->counters[i]))
            printf("gcd_via_aot_total{reason=\"%s\"} %" PRId64 "\n", aot_reason(stats->counters[i]),
                   stats->counters[i]->value);
    puts("# TYPE gcd_job_requests_total counter");
    for (size_t i = 0; i < stats->n_jobs; i++)
        for (size_t o = 0; o < COUNT_OF(outcomes) && graph_is_word(stats->jobs[i]->name); o++)
            printf("gcd_job_requests_total{gcd_job=\"%s\",outcome=\"%s\"} %" PRId64 "\n",
                   stats->jobs[i]->name, outcomes[o], job_outcome(stats->jobs[i], o));
}
