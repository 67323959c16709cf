/* What gcd-stat asks of the cache. */
#include <string.h>

#include "common/plan.h"
#include "daemon/cache/database.h"

static int64_t number(sqlite3_stmt *row) {
    return database_row(row) ? sqlite3_column_int64(row, 0) : 0;
}

static void add_counter(Arena *arena, Gcd__Stats *stats, const char *name, int64_t value) {
    Gcd__Counter *counter = MESSAGE(arena, counter);
    counter->name = (char *)name;
    counter->value = value;
    ADD(arena, stats, counters, counter);
}

void cache_stats(Cache *cache, Arena *arena, Gcd__Stats *stats) {
    static const char bytes[] =
        "SELECT (SELECT total(length(artifact) + length(request)) FROM artifacts) + "
        "(SELECT total(length(binary) + length(source)) FROM kernels)";
    Database *db = &cache->reader;
    cache_flush(cache);
    database_rest(db);
    for (Counter c = 0; c < COUNTER_COUNT; c++) {
        uv_mutex_lock(&cache->counting);
        int64_t unwritten = cache->pending.counts[c];
        uv_mutex_unlock(&cache->counting);
        add_counter(arena, stats, counter_name(c),
                    unwritten +
                        number(database_query(db, "SELECT value FROM counters WHERE name = ?", "t",
                                              counter_name(c))));
    }
    add_counter(arena, stats, "entries",
                number(database_query(db, "SELECT count(*) FROM graphs", "")));
    add_counter(arena, stats, "bytes", number(database_query(db, bytes, "")));
    database_rest(db);
}

static char *keep_text(Arena *arena, sqlite3_stmt *row, int column) {
    return arena_format(arena, "%s", database_text(row, column));
}

Gcd__Entries *cache_list(Cache *cache, Arena *arena) {
    static const char sql[] =
        "SELECT g.key, target, calls, count(kernel), "
        "length(artifact) + length(request) + total(length(binary) + length(source)), hits, "
        "compile_seconds, last_used FROM graphs g JOIN artifacts USING (key) "
        "LEFT JOIN graph_kernels ON graph = g.key LEFT JOIN kernels k ON k.key = kernel "
        "GROUP BY g.key ORDER BY last_used DESC, g.key";
    cache_flush(cache);
    database_rest(&cache->reader);
    Gcd__Entries *entries = MESSAGE(arena, entries);
    for (sqlite3_stmt *row = database_query(&cache->reader, sql, ""); database_row(row);) {
        Gcd__Entry *entry = MESSAGE(arena, entry);
        entry->key = keep_text(arena, row, 0);
        entry->target = keep_text(arena, row, 1);
        entry->calls = (uint32_t)sqlite3_column_int64(row, 2);
        entry->kernels = (uint32_t)sqlite3_column_int64(row, 3);
        entry->bytes = (uint64_t)sqlite3_column_int64(row, 4);
        entry->hits = (uint64_t)sqlite3_column_int64(row, 5);
        entry->compile_seconds = sqlite3_column_double(row, 6);
        entry->last_used = sqlite3_column_int64(row, 7);
        ADD(arena, entries, entries, entry);
    }
    database_rest(&cache->reader);
    return entries;
}

static const char *only_key(Database *db, Arena *arena, const char *prefix) {
    if (!*prefix || prefix[strspn(prefix, "0123456789abcdef")])
        arena_fail(arena, ERROR_INVALID, "a key is made of the digits 0-9 and a-f");
    sqlite3_stmt *row = database_query(
        db, "SELECT key FROM graphs WHERE key BETWEEN ?1 AND ?1 || 'g'", "t", prefix);
    const char *key = database_row(row) ? keep_text(arena, row, 0) : NULL;
    bool several = key && database_row(row);
    database_rest(db);
    if (!key || several)
        arena_fail(arena, ERROR_INVALID, "%s key starts with %.64s", key ? "more than one" : "no",
                   prefix);
    return key;
}

void cache_show(Cache *cache, Text *text, const char *prefix) {
    static const char sources[] = "SELECT source FROM graph_kernels JOIN kernels ON key = kernel "
                                  "WHERE graph = ? ORDER BY position";
    Database *db = &cache->reader;
    Arena *arena = text->arena;
    database_rest(db);
    const char *key = only_key(db, arena, prefix);
    sqlite3_stmt *row =
        database_query(db, "SELECT request, artifact FROM artifacts WHERE key = ?", "t", key);
    if (!database_row(row))
        arena_fail(arena, ERROR_SYSTEM, "entry %s is damaged", key);
    text_add(text, "== graph %s\n%s\n== plan\n", key, database_text(row, 0));
    Bytes packed = database_bytes(row, 1);
    packed.data = arena_copy(arena, packed.data, packed.len);
    database_rest(db);
    Artifact *artifact = UNPACK(arena, artifact, packed);
    plan_validate(arena, artifact);
    plan_print(text, artifact);
    row = database_query(db, sources, "t", key);
    for (int i = 0; database_row(row); i++)
        text_add(text, "\n== kernel %d\n%s", i, database_text(row, 0));
    database_rest(db);
}
