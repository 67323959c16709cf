/* Finding and storing entries. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/log.h"
#include "common/places.h"
#include "daemon/cache/database.h"

const char *counter_name(Counter counter) {
#define X(name) #name,
    static const char *const names[] = {COUNTERS(X)};
#undef X
    return names[counter];
}

Cache *cache_open(const char *dir) {
    Cache *cache = calloc(1, sizeof *cache);
    if (!cache || asprintf(&cache->path, "%s/cache.db", dir) < 0) {
        free(cache);
        return NULL;
    }
    uv_mutex_init(&cache->writing);
    uv_mutex_init(&cache->counting);
    Error error;
    if (!places_make_dir(dir, &error) || !database_open(&cache->writer, cache->path, &error) ||
        !database_open(&cache->reader, cache->path, &error))
        log_line(LOG_WARNING, "nothing will be cached: %s: %s", cache->path, error.message);
    return cache;
}

void cache_close(Cache *cache) {
    cache_flush(cache);
    database_close(&cache->reader);
    database_close(&cache->writer);
    uv_mutex_destroy(&cache->writing);
    uv_mutex_destroy(&cache->counting);
    free(cache->path);
    free(cache);
}

const char *cache_path(const Cache *cache) {
    return cache->path;
}

/* Writing */

static bool begin(Cache *cache) {
    uv_mutex_lock(&cache->writing);
    return database_run(database_query(&cache->writer, "BEGIN IMMEDIATE", ""));
}

/* Warns once for each stretch of failures. */
static bool end(Cache *cache, bool written) {
    Database *db = &cache->writer;
    written = written && database_run(database_query(db, "COMMIT", ""));
    if (!written && db->db && !cache->warned)
        log_line(LOG_WARNING, "cannot write to %s: %s", cache->path, sqlite3_errmsg(db->db));
    cache->warned = !written;
    database_rest(db);
    if (!written)
        database_run(database_query(db, "ROLLBACK", ""));
    uv_mutex_unlock(&cache->writing);
    return written;
}

static Bytes bytes_of(const char *string) {
    return (Bytes){strlen(string), (uint8_t *)string};
}

void cache_store_kernel(Cache *cache, const Key *key, const char *source, Bytes binary) {
    Key checksum = entry_checksum(key, binary, NULL, 0);
    end(cache, begin(cache) && database_run(database_query(
                                   &cache->writer, "REPLACE INTO kernels VALUES (?, ?, ?, ?)",
                                   "ttbb", key->hex, checksum.hex, binary, bytes_of(source))));
}

static bool write_graph(Database *db, const CacheEntry *entry) {
    const char *key = entry->key.hex;
    Key checksum = entry_checksum(&entry->key, entry->artifact, entry->kernel_keys, entry->kernels);
    bool written =
        database_run(database_query(db, "REPLACE INTO graphs VALUES (?, ?, ?, ?, 0, ?)", "ttiri",
                                    key, entry->target, (int64_t)entry->calls,
                                    entry->compile_seconds, (int64_t)time(NULL))) &&
        database_run(database_query(db, "REPLACE INTO artifacts VALUES (?, ?, ?, ?)", "ttbb", key,
                                    checksum.hex, entry->artifact, bytes_of(entry->request))) &&
        database_run(database_query(db, "DELETE FROM graph_kernels WHERE graph = ?", "t", key));
    for (size_t i = 0; written && i < entry->kernels; i++)
        written = database_run(database_query(db, "INSERT INTO graph_kernels VALUES (?, ?, ?)",
                                              "tit", key, (int64_t)i, entry->kernel_keys[i].hex));
    return written;
}

void cache_store_graph(Cache *cache, const CacheEntry *entry) {
    end(cache, begin(cache) && write_graph(&cache->writer, entry));
}

void cache_count(Cache *cache, Counter counter, int64_t amount) {
    uv_mutex_lock(&cache->counting);
    cache->pending.counts[counter] += amount;
    uv_mutex_unlock(&cache->counting);
}

static bool write_pending(Database *db, const Pending *pending) {
    static const char add[] = "INSERT INTO counters VALUES (?1, ?2) "
                              "ON CONFLICT (name) DO UPDATE SET value = value + ?2";
    static const char touch[] = "UPDATE graphs SET hits = hits + 1, last_used = ? WHERE key = ?";
    bool written = true;
    for (Counter c = 0; written && c < COUNTER_COUNT; c++)
        written = !pending->counts[c] ||
                  database_run(database_query(db, add, "ti", counter_name(c), pending->counts[c]));
    for (size_t i = 0; written && i < pending->hit_count; i++)
        written = database_run(
            database_query(db, touch, "it", (int64_t)time(NULL), pending->hits[i].hex));
    return written;
}

void cache_flush(Cache *cache) {
    bool written = begin(cache);
    uv_mutex_lock(&cache->counting);
    Pending taken = cache->pending;
    memset(cache->pending.counts, 0, sizeof cache->pending.counts);
    cache->pending.hit_count = 0;
    uv_mutex_unlock(&cache->counting);
    if (!end(cache, written && write_pending(&cache->writer, &taken)))
        for (Counter c = 0; c < COUNTER_COUNT; c++)
            cache_count(cache, c, taken.counts[c]);
}

/* Reading */

static bool matches(const Key *checksum, sqlite3_stmt *row, int column) {
    return !strcmp(checksum->hex, database_text(row, column));
}

bool cache_find_kernel(Cache *cache, const Key *key, Bytes *binary) {
    uv_mutex_lock(&cache->writing);
    sqlite3_stmt *row = database_query(
        &cache->writer, "SELECT checksum, binary FROM kernels WHERE key = ?", "t", key->hex);
    *binary = (Bytes){0};
    if (database_row(row)) {
        Bytes stored = database_bytes(row, 1);
        Key checksum = entry_checksum(key, stored, NULL, 0);
        if (matches(&checksum, row, 0) && (binary->data = malloc(stored.len)))
            memcpy(binary->data, stored.data, binary->len = stored.len);
    }
    database_rest(&cache->writer);
    uv_mutex_unlock(&cache->writing);
    return binary->data;
}

static Bytes keep(Arena *arena, Bytes bytes) {
    return (Bytes){bytes.len, arena_copy(arena, bytes.data, bytes.len)};
}

static bool read_kernels(Database *db, Arena *arena, CacheEntry *entry) {
    static const char sql[] = "SELECT key, checksum, binary FROM graph_kernels JOIN kernels "
                              "ON key = kernel WHERE graph = ? ORDER BY position";
    sqlite3_stmt *row = database_query(db, sql, "t", entry->key.hex);
    for (size_t keys = entry->kernels = 0; database_row(row);) {
        Key key = {0};
        snprintf(key.hex, sizeof key.hex, "%s", database_text(row, 0));
        Key checksum = entry_checksum(&key, database_bytes(row, 2), NULL, 0);
        if (!matches(&checksum, row, 1))
            return false;
        APPEND(arena, entry->kernel_keys, keys, key);
        APPEND(arena, entry->binaries, entry->kernels, keep(arena, database_bytes(row, 2)));
    }
    return true;
}

bool cache_find_graph(Cache *cache, Arena *arena, CacheEntry *entry) {
    static const char sql[] = "SELECT checksum, artifact, compile_seconds FROM artifacts "
                              "JOIN graphs USING (key) WHERE key = ?";
    Database *db = &cache->reader;
    database_rest(db); /* the arena may have failed in the middle of the last read */
    sqlite3_stmt *row = database_query(db, sql, "t", entry->key.hex);
    bool found = database_row(row), sound = found && read_kernels(db, arena, entry);
    if (sound) {
        entry->artifact = keep(arena, database_bytes(row, 1));
        entry->compile_seconds = sqlite3_column_double(row, 2);
        Key checksum =
            entry_checksum(&entry->key, entry->artifact, entry->kernel_keys, entry->kernels);
        sound = matches(&checksum, row, 0);
    }
    database_rest(db);
    if (found && !sound) {
        log_line(LOG_WARNING, "entry %s is damaged, and will be compiled again", entry->key.hex);
        cache_count(cache, COUNTER_evictions, 1);
    }
    uv_mutex_lock(&cache->counting);
    if (sound && cache->pending.hit_count < MAX_PENDING_HITS)
        cache->pending.hits[cache->pending.hit_count++] = entry->key;
    uv_mutex_unlock(&cache->counting);
    return sound;
}
