/* Keeping the cache within its cap. The cap covers the database, its log and a file set aside. */
#include <sys/statvfs.h>

#include "common/log.h"
#include "daemon/cache/internal.h"

enum {
    SLICE = 32, /* entries that one transaction drops */
    MAX_LOSSES = 1000,
};
static const double TRIM_SECONDS = 0.2; /* for which a store may have to wait */

int64_t cache_disk_bytes(const Cache *cache) {
    return cache_file_bytes(cache, "") + cache_file_bytes(cache, "-wal") +
           cache_file_bytes(cache, "-shm") + cache_file_bytes(cache, SET_ASIDE);
}

/* The log needs room between checkpoints, and so does its index. */
int64_t cache_budget(const Cache *cache) {
    const int64_t index = 64 << 10, most_log = 8 << 20, log = cache->max_bytes / 16;
    return cache->max_bytes - index - (log < most_log ? log : most_log);
}

/* Sixteen digits of a key are enough to tell a loss by. */
void cache_note_loss(Database *db, const char *key, const char *cause) {
    database_run(db, "INSERT INTO losses VALUES (substr(?, 1, 16), ?)", "tt", key, cause);
    database_run(db, "DELETE FROM losses WHERE rowid <= last_insert_rowid() - ?", "i",
                 (int64_t)MAX_LOSSES);
}

static void drop(Database *db, const char *key, const char *cause) {
    static const char *const steps[] = {
        ("DELETE FROM kernels WHERE key IN (SELECT kernel FROM graph_kernels WHERE graph = ?1) AND "
         "NOT EXISTS (SELECT 1 FROM graph_kernels WHERE kernel = kernels.key AND graph != ?1)"),
        "DELETE FROM graph_kernels WHERE graph = ?",
        "DELETE FROM requesters WHERE graph = ?",
        "DELETE FROM artifacts WHERE key = ?",
        "DELETE FROM descriptions WHERE key = ?",
        "DELETE FROM graphs WHERE key = ?",
    };
    cache_note_loss(db, key, cause);
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        database_run(db, steps[i], "t", key);
    /* Otherwise a damaged index could offer the same entry for ever. */
    if (!db->error.code && !sqlite3_changes(db->db))
        error_set(&db->error, ERROR_INVALID, "an entry that it lists is missing");
}

static int64_t used_bytes(Database *db) {
    return (database_number(db, "PRAGMA page_count", "") -
            database_number(db, "PRAGMA freelist_count", "")) *
           database_number(db, "PRAGMA page_size", "");
}

typedef struct {
    int64_t budget;
    int dropped;
} Eviction;

static void drop_oldest(Database *db, void *context) {
    Eviction *e = context;
    for (e->dropped = 0; e->dropped < SLICE && used_bytes(db) > e->budget; e->dropped++) {
        sqlite3_stmt *row = database_query(db, "SELECT key FROM graphs ORDER BY last_used", "");
        if (!database_row(db, row)) { /* what is left belongs to no entry */
            database_execute(db, "DELETE FROM kernels; DELETE FROM graph_kernels;"
                                 "DELETE FROM artifacts; DELETE FROM requesters;"
                                 "DELETE FROM descriptions");
            break;
        }
        Key key;
        key_parse(&key, database_text(db, row, 0));
        sqlite3_reset(row);
        drop(db, key.hex, "evicted");
    }
    database_run(db, "PRAGMA incremental_vacuum", "");
}

bool cache_shrink(Cache *cache) {
    uv_mutex_lock(&cache->writing);
    bool done = database_run(&cache->writer, "PRAGMA wal_checkpoint(TRUNCATE)", "");
    database_rest(&cache->writer);
    uv_mutex_unlock(&cache->writing);
    return done;
}

/* Returns whether there may be more to evict. It clears the error if there is none. */
static bool evict_slice(Cache *cache, int64_t budget, Error *error) {
    Eviction e = {budget};
    if (!cache_write(cache, drop_oldest, &e, error))
        return false;
    error->code = ERROR_NONE;
    cache_count(cache, COUNTER_evictions, e.dropped);
    return e.dropped == SLICE;
}

bool cache_trim(Cache *cache) {
    Error ignored;
    if (cache_disk_bytes(cache) <= cache_budget(cache))
        return true;
    cache_remove_file(cache, SET_ASIDE);
    for (double end = log_clock() + TRIM_SECONDS;
         evict_slice(cache, cache_budget(cache), &ignored);)
        if (log_clock() > end)
            return false;
    if (cache_disk_bytes(cache) > cache->max_bytes)
        cache_shrink(cache);
    return true;
}

typedef struct {
    const char *key, *cause;
} Loss;

static void drop_one(Database *db, void *context) {
    const Loss *loss = context;
    if (database_number(db, "SELECT count(*) FROM graphs WHERE key = ?", "t", loss->key))
        drop(db, loss->key, loss->cause);
    database_run(db, "PRAGMA incremental_vacuum", "");
}

bool cache_evict(Cache *cache, const Key *key, const char *cause, Error *error) {
    if (!cache_write(cache, drop_one, &(Loss){key->hex, cause}, error))
        return false;
    cache_count(cache, COUNTER_evictions, 1);
    return true;
}

/* An empty file is made again at the next write. To unlink it would free nothing while it is open.
 */
static bool wipe_if_full(Cache *cache) {
    struct statvfs disk;
    uv_mutex_lock(&cache->writing);
    bool wiped = cache->writer.db && statvfs(cache->dir, &disk) == 0 &&
                 disk.f_bavail * disk.f_frsize < (4 << 20) && cache_empty_file(cache, "") &&
                 cache_empty_file(cache, "-wal");
    uv_mutex_unlock(&cache->writing);
    return wiped;
}

/* Even to delete rows takes space. Where there is none, the counters are lost too. */
bool cache_clear(Cache *cache, Error *error) {
    cache_remove_file(cache, SET_ASIDE);
    while (evict_slice(cache, 0, error))
        continue;
    bool cleared = !error->code;
    return (cleared && cache_shrink(cache)) || wipe_if_full(cache) || cleared;
}
