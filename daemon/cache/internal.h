/* What the files of the cache share. Each uses only those that are listed before it. */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <uv.h>

#include "daemon/cache/cache.h"

enum { MAX_USES = 4096 };

/* The requests of one job for one graph. */
typedef struct {
    Requester requester;
    Key key; /* empty if they failed */
    int64_t hits, joined, misses, failures;
    double when;
} Use;

/* The latest request that failed for want of an entry. No table has it. */
typedef struct {
    uid_t user;
    double when;
    Key key;
    size_t calls;
    char *request;
} Refusal;

struct Cache {
    char dir[PATH_MAX], path[PATH_MAX + 16];
    int64_t max_bytes;
    _Atomic ino_t damaged; /* the file in which some connection found damage; else 0 */
    Database readers[PURPOSES];
    uv_mutex_t finding; /* over the reader for kernels */
    uv_mutex_t writing; /* over the writer; taken before `noting` */
    Database writer;
    uv_mutex_t flushing; /* taken before `writing` */
    uv_mutex_t noting;   /* over the rest */
    Error trouble;       /* why entries are not being stored */
    Refusal refusal;
    int64_t counts[COUNTER_COUNT];
    Use uses[MAX_USES];
    size_t use_count, uses_taken; /* a flush is writing the first of them */
};

/* A condition on the rows of `graphs g`, whose parameter ?1 is a view's user. */
#define IS_VISIBLE "(?1 < 0 OR EXISTS (SELECT 1 FROM requesters WHERE graph = g.key AND user = ?1))"

/* storage.c */

/* Makes a change in one transaction, unless the connection fails. It may be called twice. */
bool cache_write(Cache *cache, void (*change)(Database *db, void *context), void *context,
                 Error *error);
/* Warns once for each period of trouble. NULL ends one. */
void cache_set_trouble(Cache *cache, const Error *error);
/* Fails the arena if the view's connection has failed. */
void cache_require_read(const CacheView *view);
/* The size of the database's file that has this suffix, or 0. */
int64_t cache_file_bytes(const Cache *cache, const char *suffix);
void cache_remove_file(const Cache *cache, const char *suffix);
bool cache_empty_file(const Cache *cache, const char *suffix);
#define SET_ASIDE ".damaged"
/* Seconds since 1970, with their fraction. */
double cache_now(void);

/* evict.c */

/* Within a change: notes why an entry is gone, as "evicted" or "damaged". */
void cache_note_loss(Database *db, const char *key, const char *cause);
int64_t cache_disk_bytes(const Cache *cache);
/* What the cap leaves for the database itself. */
int64_t cache_budget(const Cache *cache);
/* Evicts the least recently used entries until the files fit the cap. False if that takes long, and
 * it must be called again. */
bool cache_trim(Cache *cache);

/* ledger.c */

/* Those in the file, plus those that have yet to be written. It must be a view's first read. */
void cache_read_counts(Cache *cache, Database *db, int64_t counts[COUNTER_COUNT]);

/* entries.c */

/* With its target, request and sources. False if it is absent or damaged. */
bool cache_read_whole(const CacheView *view, CacheEntry *entry);
char *cache_keep_text(const CacheView *view, sqlite3_stmt *row, int column);
