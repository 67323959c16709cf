/* The SQLite cache of graphs and, under them, kernels. Several daemons may share its file.
 *
 * Trouble with the cache never fails a request: what cannot be read is a miss, what cannot be
 * written is served uncached, and the log says so. */
#pragma once

#include "common/text.h"
#include "daemon/cache/counters.h"
#include "daemon/cache/key.h"

typedef struct Cache Cache;

typedef struct {
    Key key;
    const char *target, *request;
    size_t calls;
    Bytes artifact;
    size_t kernels;
    Key *kernel_keys;
    Bytes *binaries;
    double compile_seconds;
} CacheEntry;

/* NULL only if memory is short. */
Cache *cache_open(const char *dir);
void cache_close(Cache *cache);
const char *cache_path(const Cache *cache);

/* For any thread. */

/* The caller frees binary->data. */
bool cache_find_kernel(Cache *cache, const Key *key, Bytes *binary);
void cache_store_kernel(Cache *cache, const Key *key, const char *source, Bytes binary);
/* Its kernels must have been stored. */
void cache_store_graph(Cache *cache, const CacheEntry *entry);
/* Counts and hits collect in memory until the next flush. */
void cache_count(Cache *cache, Counter counter, int64_t amount);
void cache_flush(Cache *cache);

/* For the loop's thread alone. They have a connection of their own, so a hit never waits for a
 * write. They may fail the arena. */

/* Fills in the artifact, the binaries and compile_seconds, and notes the hit. */
bool cache_find_graph(Cache *cache, Arena *arena, CacheEntry *entry);
void cache_stats(Cache *cache, Arena *arena, Gcd__Stats *stats);
Gcd__Entries *cache_list(Cache *cache, Arena *arena);
/* The request, plan and CUDA of the one entry whose key starts with `prefix`. */
void cache_show(Cache *cache, Text *text, const char *prefix);
