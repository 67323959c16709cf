/* The life of the cache's file: it is opened, written in transactions, and made again when it is
 * damaged or gone. Every connection checks before use that its file still has the name, so no
 * thread or daemon need tell another of a new one. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/log.h"
#include "common/system/paths.h"
#include "daemon/cache/internal.h"
#include "daemon/cache/schema.h"

enum { WRITER_PATIENCE = 5000, READER_PATIENCE = 1000, SHORT_PATIENCE = 50 }; /* milliseconds */

typedef struct {
    char path[PATH_MAX + 32];
} Name;

static Name name_of(const Cache *cache, const char *suffix) {
    Name name;
    snprintf(name.path, sizeof name.path, "%s%s", cache->path, suffix);
    return name;
}

int64_t cache_file_bytes(const Cache *cache, const char *suffix) {
    struct stat file;
    return stat(name_of(cache, suffix).path, &file) == 0 ? file.st_size : 0;
}

void cache_remove_file(const Cache *cache, const char *suffix) {
    unlink(name_of(cache, suffix).path);
}

bool cache_empty_file(const Cache *cache, const char *suffix) {
    return truncate(name_of(cache, suffix).path, 0) == 0;
}

double cache_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void cache_set_trouble(Cache *cache, const Error *error) {
    uv_mutex_lock(&cache->noting);
    bool was = cache->trouble.code;
    cache->trouble = error ? *error : (Error){0};
    uv_mutex_unlock(&cache->noting);
    if (error && !was)
        log_line(LOG_WARNING, "nothing is being cached: %s", error->message);
    else if (!error && was)
        log_line(LOG_INFO, "caching again");
}

/* Opening */

/* SQLite finds a database's log by name. The lock keeps a connection from pairing one file with
 * another's log while they are replaced. Closing the result lifts it. */
static int lock_dir(const Cache *cache, int operation, int patience, Error *error) {
    int dir = open(cache->dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (int waited = 0; dir >= 0 && flock(dir, operation | LOCK_NB) != 0; waited += 2) {
        if (errno != EWOULDBLOCK) /* the file system has no such locks */
            break;
        if (waited >= patience) {
            close(dir);
            error_set(error, ERROR_SYSTEM, "another daemon has locked its directory");
            return -1;
        }
        uv_sleep(2);
    }
    if (dir < 0)
        error_set(error, ERROR_SYSTEM, "cannot open its directory: %s", strerror(errno));
    return dir;
}

static bool connect_writer(Cache *cache) {
    if (!cache_file_bytes(cache, "")) {
        cache_remove_file(cache, "");
        cache_remove_file(cache, "-wal");
        cache_remove_file(cache, "-shm");
    }
    return database_open(&cache->writer, cache->path, true, WRITER_PATIENCE) &&
           schema_upgrade(&cache->writer, WRITER_PATIENCE);
}

static bool set_aside(Cache *cache) {
    Name aside = name_of(cache, SET_ASIDE);
    database_close(&cache->writer);
    if (rename(cache->path, aside.path) != 0 && unlink(cache->path) != 0)
        return error_set(&cache->writer.error, ERROR_SYSTEM,
                         "it is damaged, and cannot be set aside: %s", strerror(errno));
    log_line(LOG_WARNING, "the cache was damaged, and starts again empty; the old file is %s",
             aside.path);
    cache_count(cache, COUNTER_rebuilds, 1);
    return true;
}

/* A file from a later release may look damaged to a reader, so it is opened before it is judged. */
static bool open_writer(Cache *cache) {
    Database *db = &cache->writer;
    database_close(db);
    ino_t damaged = atomic_exchange(&cache->damaged, 0);
    int lock = paths_make_dir(cache->dir, &db->error)
                   ? lock_dir(cache, LOCK_EX, WRITER_PATIENCE, &db->error)
                   : -1;
    bool open = lock >= 0 && connect_writer(cache);
    if (open ? db->inode == damaged : db->error.code == ERROR_INVALID)
        open = set_aside(cache) && connect_writer(cache);
    if (!open)
        database_close(db);
    if (lock >= 0)
        close(lock);
    Error error = db->error;
    error_wrap(&error, "%s", cache->path);
    cache_set_trouble(cache, open ? NULL : &error);
    return open;
}

static void note_damage(Cache *cache, const Database *db) {
    if (db->error.code == ERROR_INVALID && db->inode)
        cache->damaged = db->inode;
}

static void open_reader(Cache *cache, Database *db) {
    database_close(db);
    int lock = lock_dir(cache, LOCK_SH, READER_PATIENCE, &db->error);
    if (lock < 0)
        return;
    /* To open an empty file would delete the log that others may still use. */
    if (cache_file_bytes(cache, "") && database_open(db, cache->path, false, READER_PATIENCE) &&
        !schema_check(db)) {
        note_damage(cache, db);
        database_close(db);
    }
    close(lock);
}

Cache *cache_open(const char *dir, int64_t max_bytes) {
    Cache *cache = calloc(1, sizeof *cache);
    if (!cache)
        return NULL;
    snprintf(cache->dir, sizeof cache->dir, "%s", dir);
    snprintf(cache->path, sizeof cache->path, "%s/cache.db", dir);
    cache->max_bytes = max_bytes;
    uv_mutex_init(&cache->finding);
    uv_mutex_init(&cache->writing);
    uv_mutex_init(&cache->flushing);
    uv_mutex_init(&cache->noting);
    if (open_writer(cache))
        open_reader(cache, &cache->readers[FOR_HITS]);
    return cache;
}

void cache_close(Cache *cache) {
    for (Purpose purpose = 0; purpose < PURPOSES; purpose++)
        database_close(&cache->readers[purpose]);
    database_close(&cache->writer);
    uv_mutex_destroy(&cache->finding);
    uv_mutex_destroy(&cache->writing);
    uv_mutex_destroy(&cache->flushing);
    uv_mutex_destroy(&cache->noting);
    free(cache->refusal.request);
    free(cache);
}

/* Reading and writing */

CacheView cache_view(Cache *cache, Purpose purpose, Arena *arena, int64_t user) {
    Database *db = &cache->readers[purpose];
    if (!database_is_current(db, cache->path))
        open_reader(cache, db);
    /* One snapshot, or an entry that is evicted while it is read would look damaged. */
    database_run(db, "BEGIN", "");
    return (CacheView){cache, db, arena, user};
}

/* If even this fails, closing the connection ends the transaction. */
static void roll_back(Database *db) {
    database_rest(db);
    if (db->db && !sqlite3_get_autocommit(db->db) && !database_run(db, "ROLLBACK", ""))
        database_close(db);
    database_rest(db);
}

void cache_view_end(const CacheView *view) {
    note_damage(view->cache, view->db);
    roll_back(view->db);
    /* The next report may be weeks away, and an open file keeps its space even if it is deleted. */
    if (view->db == &view->cache->readers[FOR_REPORTS])
        database_close(view->db);
}

void cache_require_read(const CacheView *view) {
    if (view->db->error.code)
        arena_fail(view->arena, ERROR_SYSTEM, "cannot read %s: %s", view->cache->path,
                   view->db->error.message);
}

static bool transact(Cache *cache, void (*change)(Database *db, void *context), void *context,
                     Error *error) {
    Database *db = &cache->writer;
    bool ready = (!cache->damaged && database_is_current(db, cache->path)) || open_writer(cache);
    if (ready && database_run(db, "BEGIN IMMEDIATE", "") && schema_check(db))
        change(db, context);
    bool written = database_run(db, "COMMIT", "");
    /* A writer that is frozen with the lock must not cost each store the whole wait. */
    if (db->db && (written || (sqlite3_errcode(db->db) & 0xff) == SQLITE_BUSY))
        sqlite3_busy_timeout(db->db, written ? WRITER_PATIENCE : SHORT_PATIENCE);
    if (!written) {
        error_set(error, ERROR_SYSTEM, "%s: %s", cache->path, db->error.message);
        note_damage(cache, db);
    }
    bool other_schema = db->error.code == ERROR_UNSUPPORTED;
    roll_back(db);
    if (other_schema)
        database_close(db);
    return written;
}

bool cache_write(Cache *cache, void (*change)(Database *db, void *context), void *context,
                 Error *error) {
    uv_mutex_lock(&cache->writing);
    bool written = transact(cache, change, context, error) ||
                   (cache->damaged && transact(cache, change, context, error));
    uv_mutex_unlock(&cache->writing);
    return written;
}
