/* The latest hits, by a hash of the request's very bytes. A job's ranks all ask for one graph at
 * once, and only the first need wait for it to be checked, hashed and read from the database. */
#pragma once

#include "daemon/cache/record.h"

enum { RECENT_HITS = 8 };

typedef struct {
    Key request;
    CacheEntry entry;
    Arena arena;
} RecentHit;

typedef struct {
    RecentHit hits[RECENT_HITS];
    size_t count; /* ever kept */
} Recent;

/* Copies what a reply needs, unless that is large or memory is short. */
void recent_keep(Recent *recent, const Key *request, const CacheEntry *entry);
/* NULL if there is none. The cache may since have dropped it. */
const CacheEntry *recent_find(const Recent *recent, const Key *request);
void recent_clear(Recent *recent);
