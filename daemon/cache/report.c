/* What gcd-stat asks of the cache. */
#include <string.h>

#include "common/plan/plan.h"
#include "daemon/cache/internal.h"

void stats_add(Arena *arena, Gcd__Stats *stats, const char *name, int64_t value) {
    Gcd__Counter *counter = MESSAGE(arena, counter);
    counter->name = (char *)name;
    counter->value = value;
    ADD(arena, stats, counters, counter);
}

static void add_jobs(const CacheView *view, Gcd__Stats *stats) {
    static const char sql[] =
        "SELECT name, total(hits), total(joined), total(misses), total(failures) FROM jobs "
        "WHERE ?1 < 0 OR user = ?1 GROUP BY name ORDER BY max(last_used) DESC";
    sqlite3_stmt *row = database_query(view->db, sql, "i", view->user);
    while (database_row(view->db, row)) {
        Gcd__Job *job = MESSAGE(view->arena, job);
        job->name = cache_keep_text(view, row, 0);
        job->hits = sqlite3_column_int64(row, 1);
        job->joined = sqlite3_column_int64(row, 2);
        job->misses = sqlite3_column_int64(row, 3);
        job->failures = sqlite3_column_int64(row, 4);
        ADD(view->arena, stats, jobs, job);
    }
}

/* It answers even if the file cannot be read, with what this daemon has counted. */
void cache_stats(const CacheView *view, Gcd__Stats *stats) {
    static const char bytes[] =
        "SELECT (SELECT total(length(artifact) + length(request)) FROM artifacts) + "
        "(SELECT total(length(binary) + length(source)) FROM kernels)";
    Cache *cache = view->cache;
    Arena *arena = view->arena;
    int64_t counts[COUNTER_COUNT];
    cache_read_counts(cache, view->db, counts);
    for (Counter c = 0; c < COUNTER_COUNT; c++)
        stats_add(arena, stats, counter_name(c), counts[c]);
    stats_add(arena, stats, "entries",
              database_number(view->db, "SELECT count(*) FROM graphs", ""));
    stats_add(arena, stats, "bytes", database_number(view->db, bytes, ""));
    stats_add(arena, stats, "disk_bytes", cache_disk_bytes(cache));
    stats_add(arena, stats, "max_bytes", cache->max_bytes);
    add_jobs(view, stats);
    stats->cache_path = cache->path;
    Error *trouble = NEW(arena, Error);
    uv_mutex_lock(&cache->noting);
    *trouble = cache->trouble;
    uv_mutex_unlock(&cache->noting);
    stats->trouble = trouble->message;
}

Gcd__Entries *cache_list(const CacheView *view) {
    static const char sql[] =
        "SELECT g.key, target, calls, count(kernel), "
        "length(artifact) + length(request) + total(length(binary) + length(source)), hits, "
        "compile_seconds, last_used FROM graphs g JOIN artifacts USING (key) "
        "LEFT JOIN graph_kernels ON graph = g.key LEFT JOIN kernels k ON k.key = kernel "
        "WHERE " IS_VISIBLE " GROUP BY g.key ORDER BY last_used DESC, g.key";
    Gcd__Entries *entries = MESSAGE(view->arena, entries);
    sqlite3_stmt *row = database_query(view->db, sql, "i", view->user);
    while (database_row(view->db, row)) {
        Gcd__Entry *entry = MESSAGE(view->arena, entry);
        entry->key = cache_keep_text(view, row, 0);
        entry->target = cache_keep_text(view, row, 1);
        entry->calls = (uint32_t)sqlite3_column_int64(row, 2);
        entry->kernels = (uint32_t)sqlite3_column_int64(row, 3);
        entry->bytes = (uint64_t)sqlite3_column_int64(row, 4);
        entry->hits = (uint64_t)sqlite3_column_int64(row, 5);
        entry->compile_seconds = record_plausible_seconds(sqlite3_column_double(row, 6));
        entry->last_used = sqlite3_column_int64(row, 7);
        ADD(view->arena, entries, entries, entry);
    }
    if (view->db->db) /* with no file, nothing is cached */
        cache_require_read(view);
    return entries;
}

Key cache_complete_key(const CacheView *view, const char *prefix) {
    static const char sql[] =
        "SELECT key FROM graphs g WHERE key BETWEEN ?2 AND ?2 || 'g' AND " IS_VISIBLE;
    if (!key_is_prefix(prefix))
        arena_fail(view->arena, ERROR_INVALID, "a key is made of the digits 0-9 and a-f");
    Key key;
    sqlite3_stmt *row = database_query(view->db, sql, "it", view->user, prefix);
    bool found = database_row(view->db, row) && key_parse(&key, database_text(view->db, row, 0));
    bool several = found && database_row(view->db, row);
    cache_require_read(view);
    if (!found || several)
        arena_fail(view->arena, ERROR_INVALID, "%s key starts with %.64s",
                   found ? "more than one" : "no", prefix);
    return key;
}

/* One for each card. */
static void show_verdicts(const CacheView *view, Text *text, const Gcd__Choice *choice) {
    static const char sql[] = "SELECT request FROM graphs g JOIN artifacts USING (key) WHERE NOT "
                              "calls AND instr(CAST(request AS TEXT), ?2) AND " IS_VISIBLE;
    const char *mark = arena_format(view->arena, "\n" VERDICT_MARK "%s,", choice->key);
    sqlite3_stmt *row = database_query(view->db, sql, "it", view->user, mark);
    while (database_row(view->db, row))
        text_add(text, "\n== verdict\n%s", database_text(view->db, row, 0));
}

void cache_show(const CacheView *view, Text *text, const Key *key) {
    CacheEntry entry = {*key};
    if (!cache_read_whole(view, &entry))
        arena_fail(view->arena, ERROR_SYSTEM, "entry %s is damaged", key->hex);
    text_add(text, "== graph %s\n%s\n== plan\n", key->hex, entry.request);
    Artifact *artifact = UNPACK(view->arena, artifact, entry.artifact);
    plan_validate(view->arena, artifact);
    plan_print(text, artifact);
    for (size_t i = 0; i < artifact->n_choices; i++)
        show_verdicts(view, text, artifact->choices[i]);
    for (size_t i = 0; i < entry.kernels; i++)
        text_add(text, "\n== kernel %zu\n%s", i, entry.sources[i]);
}
