/* The SQLite cache of graphs and, under them, kernels. Several daemons may share its file.
 *
 * Trouble with the cache never fails a compile: what cannot be read is a miss, what cannot be
 * written is served uncached, and a damaged or vanished file is made again. */
#pragma once

#include <sys/types.h>

#include "common/settings.h"
#include "common/text.h"
#include "daemon/cache/counters.h"
#include "daemon/cache/database.h"
#include "daemon/cache/record.h"

typedef struct Cache Cache;

typedef struct {
    uid_t user;
    char job[MAX_JOB + 1];
} Requester;

/* NULL only if memory is short. */
Cache *cache_open(const char *dir, int64_t max_bytes);
/* What has not been flushed is lost. */
void cache_close(Cache *cache);

/* For any thread. */

/* The caller frees binary->data. */
bool cache_find_kernel(Cache *cache, const Key *key, Bytes *binary);
/* Stores it with its kernels, whole or not at all, and then makes the cache fit its cap. */
bool cache_store(Cache *cache, const CacheEntry *entry, Error *error);

/* Counts and uses collect in memory until the next flush. */
void cache_count(Cache *cache, Counter counter, int64_t amount);
/* Counts how a request ended: as one of hits, joined, misses and failures. `key` may be NULL. */
void cache_note(Cache *cache, const Requester *requester, const Key *key, Counter outcome);
/* Of an entry that is no graph, and so no hit. */
void cache_note_use(Cache *cache, const Requester *requester, const Key *key);
/* Remembers for cache_explain() a miss that was not to be compiled. */
void cache_note_refusal(Cache *cache, uid_t user, const CacheEntry *entry);
/* It also makes the cache fit its cap. False if it must be called again for that. */
bool cache_flush(Cache *cache);

bool cache_zero(Cache *cache, Error *error);
bool cache_clear(Cache *cache, Error *error);
/* `cause` is for cache_explain(). */
bool cache_evict(Cache *cache, const Key *key, const char *cause, Error *error);
/* Gives the space of what was evicted back to the disk. It waits for every view to end. */
bool cache_shrink(Cache *cache);

/* Reading. Each of these has a connection of its own, so a hit never waits for a write or a report,
 * and serves one thread at a time. */
typedef enum { FOR_HITS, FOR_REPORTS, FOR_KERNELS, PURPOSES } Purpose;

enum { EVERYONE = -1 };

typedef struct {
    Cache *cache;
    Database *db;
    Arena *arena; /* the functions that take a view may fail it */
    int64_t user; /* whose entries and jobs it shows, or EVERYONE's */
} CacheView;

CacheView cache_view(Cache *cache, Purpose purpose, Arena *arena, int64_t user);
/* Must follow, also if the arena has failed. */
void cache_view_end(const CacheView *view);

/* Whoever knows the key may have the entry. Fills in the artifact, the binaries and their keys, and
 * compile_seconds. */
bool cache_find_graph(const CacheView *view, CacheEntry *entry);
/* Whether it is there, sound or not. It never fails the arena. */
bool cache_has_graph(const CacheView *view, const Key *key);
/* Checks some of the entries that follow a key. With `exporting` it stops at a sound one, which it
 * seals into the slice; without, it drops the damaged. */
Gcd__Slice *cache_scan(const CacheView *view, const char *after, bool exporting);

void cache_stats(const CacheView *view, Gcd__Stats *stats);
void stats_add(Arena *arena, Gcd__Stats *stats, const char *name, int64_t value);
Gcd__Entries *cache_list(const CacheView *view);
/* The one key that starts with `prefix`. */
Key cache_complete_key(const CacheView *view, const char *prefix);
/* An entry's request, plan and CUDA. */
void cache_show(const CacheView *view, Text *text, const Key *key);
/* Why an entry had to be compiled; without a key, the one that `user` last missed, and then what
 * has not been compiled as it might. */
void cache_explain(const CacheView *view, Text *text, const Key *key, uid_t user);
