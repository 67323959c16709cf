/* Finding, storing and checking entries. Nothing is served unless it matches its checksum. */
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "daemon/cache/internal.h"

typedef enum { ABSENT, DAMAGED, SOUND } Finding;

/* Ties an entry's contents to its key. */
static Key checksum_of(const Key *key, Bytes contents, const Key *kernels, size_t count) {
    const Bytes parts[] = {{sizeof *key, (uint8_t *)key},
                           contents,
                           {count * sizeof *kernels, (uint8_t *)(count ? kernels : key)}};
    return key_of_bytes(parts, COUNT_OF(parts));
}

static Bytes bytes_of(const char *string) {
    return (Bytes){strlen(string), (uint8_t *)string};
}

/* Of what describes an entry. A hit reads none of that, so it has a checksum of its own. */
static Key description_checksum(const CacheEntry *entry) {
    uint64_t calls = entry->calls;
    const Bytes parts[] = {bytes_of(entry->key.hex),
                           bytes_of(entry->target),
                           bytes_of(entry->request),
                           {sizeof calls, (uint8_t *)&calls}};
    Key checksum = key_of_bytes(parts, COUNT_OF(parts));
    for (size_t i = 0; i < entry->kernels; i++)
        checksum = checksum_of(&checksum, bytes_of(entry->sources[i]), NULL, 0);
    return checksum;
}

/* Storing */

/* A damaged index can take a row without complaint, and then not find it. */
static void require_findable(Database *db, const CacheEntry *entry) {
    static const char sql[] =
        "SELECT (SELECT count(*) FROM artifacts JOIN graphs USING (key) WHERE key = ?1) + "
        "(SELECT count(*) FROM graph_kernels JOIN kernels ON key = kernel WHERE graph = ?1)";
    int64_t rows = database_number(db, sql, "t", entry->key.hex);
    if (!db->error.code && rows != 1 + (int64_t)entry->kernels)
        error_set(&db->error, ERROR_INVALID, "an entry that it has just taken is missing");
}

static void write_entry(Database *db, void *context) {
    static const char kernel[] =
        "INSERT INTO kernels VALUES (?1, ?2, ?3, ?4) ON CONFLICT (key) DO UPDATE "
        "SET checksum = ?2, binary = ?3, source = ?4 "
        "WHERE checksum != ?2 OR binary != ?3 OR source != ?4";
    const CacheEntry *entry = context;
    const char *key = entry->key.hex;
    Key checksum = checksum_of(&entry->key, entry->artifact, entry->kernel_keys, entry->kernels);
    database_run(db, "REPLACE INTO graphs VALUES (?, ?, ?, ?, 0, ?)", "ttirr", key, entry->target,
                 (int64_t)entry->calls, entry->compile_seconds, cache_now());
    database_run(db, "REPLACE INTO artifacts VALUES (?, ?, ?, ?)", "ttbb", key, checksum.hex,
                 entry->artifact, bytes_of(entry->request));
    checksum = description_checksum(entry);
    database_run(db, "REPLACE INTO descriptions VALUES (?, ?)", "tt", key, checksum.hex);
    database_run(db, "DELETE FROM graph_kernels WHERE graph = ?", "t", key);
    if (entry->was_damaged)
        cache_note_loss(db, key, "damaged");
    for (size_t i = 0; i < entry->kernels && !db->error.code; i++) {
        const Key *its = &entry->kernel_keys[i];
        checksum = checksum_of(its, entry->binaries[i], NULL, 0);
        database_run(db, kernel, "ttbb", its->hex, checksum.hex, entry->binaries[i],
                     bytes_of(entry->sources[i]));
        database_run(db, "INSERT INTO graph_kernels VALUES (?, ?, ?)", "tit", key, (int64_t)i,
                     its->hex);
    }
    require_findable(db, entry);
}

bool cache_store(Cache *cache, const CacheEntry *entry, Error *error) {
    size_t bytes = entry->artifact.len + strlen(entry->request);
    for (size_t i = 0; i < entry->kernels; i++)
        bytes += entry->binaries[i].len + strlen(entry->sources[i]);
    /* It would push out all the others, and then itself. */
    if ((int64_t)bytes > cache_budget(cache) / 8 * 7)
        return error_set(error, ERROR_UNSUPPORTED, "its %zu bytes do not fit in GCD_MAX_SIZE",
                         bytes);
    Error trouble;
    bool stored = cache_write(cache, write_entry, (void *)entry, &trouble);
    cache_set_trouble(cache, stored ? NULL : &trouble);
    if (!stored)
        *error = trouble;
    if (stored && cache_disk_bytes(cache) > cache_budget(cache))
        cache_flush(cache);
    return stored;
}

/* Finding */

/* The row has a checksum and then a binary. */
static bool is_sound_kernel(Database *db, sqlite3_stmt *row, const Key *key) {
    Key checksum = checksum_of(key, database_bytes(db, row, 1), NULL, 0);
    return !strcmp(checksum.hex, database_text(db, row, 0));
}

bool cache_find_kernel(Cache *cache, const Key *key, Bytes *binary) {
    uv_mutex_lock(&cache->finding);
    CacheView view = cache_view(cache, FOR_KERNELS, NULL, EVERYONE);
    sqlite3_stmt *row = database_query(
        view.db, "SELECT checksum, binary FROM kernels WHERE key = ?", "t", key->hex);
    *binary = (Bytes){0};
    if (database_row(view.db, row) && is_sound_kernel(view.db, row, key)) {
        Bytes stored = database_bytes(view.db, row, 1);
        if ((binary->data = malloc(stored.len)))
            memcpy(binary->data, stored.data, binary->len = stored.len);
    }
    cache_view_end(&view);
    uv_mutex_unlock(&cache->finding);
    return binary->data;
}

static Bytes keep(const CacheView *view, sqlite3_stmt *row, int column) {
    return wire_copy(view->arena, database_bytes(view->db, row, column));
}

char *cache_keep_text(const CacheView *view, sqlite3_stmt *row, int column) {
    return (char *)keep(view, row, column).data;
}

static bool read_kernels(const CacheView *view, CacheEntry *entry) {
    static const char sql[] = "SELECT checksum, binary, key FROM graph_kernels JOIN kernels "
                              "ON key = kernel WHERE graph = ? ORDER BY position";
    sqlite3_stmt *row = database_query(view->db, sql, "t", entry->key.hex);
    for (size_t keys = entry->kernels = 0; database_row(view->db, row);) {
        Key key;
        if (!key_parse(&key, database_text(view->db, row, 2)) ||
            !is_sound_kernel(view->db, row, &key))
            return false;
        APPEND(view->arena, entry->kernel_keys, keys, key);
        APPEND(view->arena, entry->binaries, entry->kernels, keep(view, row, 1));
    }
    return true;
}

static Finding read_entry(const CacheView *view, CacheEntry *entry) {
    static const char sql[] = "SELECT checksum, artifact, compile_seconds FROM artifacts "
                              "JOIN graphs USING (key) WHERE key = ?";
    sqlite3_stmt *row = database_query(view->db, sql, "t", entry->key.hex);
    if (!database_row(view->db, row))
        return ABSENT;
    bool sound = read_kernels(view, entry);
    entry->artifact = keep(view, row, 1);
    entry->compile_seconds = record_plausible_seconds(sqlite3_column_double(row, 2));
    Key checksum = checksum_of(&entry->key, entry->artifact, entry->kernel_keys, entry->kernels);
    sound = sound && !strcmp(checksum.hex, database_text(view->db, row, 0));
    return view->db->error.code ? ABSENT : sound ? SOUND : DAMAGED;
}

bool cache_find_graph(const CacheView *view, CacheEntry *entry) {
    Finding finding = read_entry(view, entry);
    if ((entry->was_damaged = finding == DAMAGED)) {
        log_line(LOG_WARNING, "entry %s is damaged, and will be compiled again", entry->key.hex);
        cache_count(view->cache, COUNTER_damaged, 1);
        cache_count(view->cache, COUNTER_evictions, 1);
    }
    return finding == SOUND;
}

bool cache_has_graph(const CacheView *view, const Key *key) {
    return database_row(
        view->db, database_query(view->db, "SELECT 1 FROM graphs WHERE key = ?", "t", key->hex));
}

/* Reading all of an entry */

/* Release 0.1.0 stored no such checksum. Its request can still be held against its target. */
static bool is_well_described(const CacheView *view, const CacheEntry *entry) {
    sqlite3_stmt *row = database_query(view->db, "SELECT checksum FROM descriptions WHERE key = ?",
                                       "t", entry->key.hex);
    if (database_row(view->db, row))
        return !strcmp(description_checksum(entry).hex, database_text(view->db, row, 0));
    const char *start = arena_format(view->arena, "# target %s", entry->target);
    size_t length = strlen(start);
    return !strncmp(entry->request, start, length) &&
           (entry->request[length] == ',' || entry->request[length] == '\n');
}

bool cache_read_whole(const CacheView *view, CacheEntry *entry) {
    static const char sql[] =
        "SELECT target, calls, request FROM graphs JOIN artifacts USING (key) WHERE key = ?";
    bool sound = read_entry(view, entry) == SOUND;
    sqlite3_stmt *row = database_query(view->db, sql, "t", entry->key.hex);
    if (database_row(view->db, row)) {
        entry->target = cache_keep_text(view, row, 0);
        entry->calls = (size_t)sqlite3_column_int64(row, 1);
        entry->request = cache_keep_text(view, row, 2);
    }
    entry->sources = NEW_ARRAY(view->arena, const char *, entry->kernels);
    for (size_t i = 0; i < entry->kernels; i++) {
        row = database_query(view->db, "SELECT source FROM kernels WHERE key = ?", "t",
                             entry->kernel_keys[i].hex);
        entry->sources[i] = database_row(view->db, row) ? cache_keep_text(view, row, 0) : "";
    }
    sound = sound && entry->request && is_well_described(view, entry);
    cache_require_read(view);
    return sound;
}
