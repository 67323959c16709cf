/* Counts, and who used which entry when. They collect in memory, so that a hit writes nothing. */
#include <string.h>

#include "daemon/cache/internal.h"

enum { MAX_JOBS = 1000 /* labels kept for each user */ };

/* NULL if there is no room, which only makes an entry seem less used. */
static Use *use_of(Cache *cache, const Requester *requester, const Key *key) {
    for (Use *use = &cache->uses[cache->uses_taken]; use < &cache->uses[cache->use_count]; use++)
        if (key_equal(&use->key, key) && use->requester.user == requester->user &&
            !strcmp(use->requester.job, requester->job))
            return use;
    if (cache->use_count == MAX_USES)
        return NULL;
    cache->uses[cache->use_count] = (Use){*requester, *key};
    return &cache->uses[cache->use_count++];
}

void cache_note(Cache *cache, const Requester *requester, const Key *key, Counter outcome) {
    uv_mutex_lock(&cache->noting);
    cache->counts[outcome]++;
    Use *use = use_of(cache, requester, key ? key : &(Key){0});
    if (use) {
        use->hits += outcome == COUNTER_hits;
        use->joined += outcome == COUNTER_joined;
        use->misses += outcome == COUNTER_misses;
        use->failures += outcome == COUNTER_failures;
        use->when = cache_now();
    }
    uv_mutex_unlock(&cache->noting);
}

void cache_note_use(Cache *cache, const Requester *requester, const Key *key) {
    uv_mutex_lock(&cache->noting);
    Use *use = use_of(cache, requester, key);
    if (use)
        use->when = cache_now();
    uv_mutex_unlock(&cache->noting);
}

static void write_job(Database *db, const Use *use) {
    static const char add[] =
        "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT (user, name) DO UPDATE "
        "SET hits = hits + ?3, joined = joined + ?4, misses = misses + ?5, "
        "failures = failures + ?6, last_used = ?7";
    static const char forget[] = "DELETE FROM jobs WHERE user = ?1 AND name IN (SELECT name FROM "
                                 "jobs WHERE user = ?1 ORDER BY last_used DESC LIMIT -1 OFFSET ?2)";
    int64_t user = use->requester.user;
    database_run(db, add, "itiiiir", user, use->requester.job, use->hits, use->joined, use->misses,
                 use->failures, use->when);
    if (database_number(db, "SELECT count(*) FROM jobs WHERE user = ?", "i", user) > MAX_JOBS)
        database_run(db, forget, "ii", user, (int64_t)MAX_JOBS);
}

static void write_use(Database *db, const Use *use) {
    static const char touch[] =
        "UPDATE graphs SET hits = hits + ?, last_used = max(last_used, ?) WHERE key = ?";
    static const char request[] =
        "INSERT INTO requesters SELECT key, ?2, ?3 FROM graphs WHERE key = ?1 "
        "ON CONFLICT (graph, user) DO UPDATE SET last_missed = ?3 WHERE ?3 > last_missed";
    database_run(db, touch, "irt", use->hits, use->when, use->key.hex);
    database_run(db, request, "tir", use->key.hex, (int64_t)use->requester.user,
                 use->misses || use->joined ? use->when : 0.0);
    if (use->requester.job[0])
        write_job(db, use);
}

typedef struct {
    int64_t counts[COUNTER_COUNT];
    const Use *uses;
    size_t use_count;
} Pending;

static void write_pending(Database *db, void *context) {
    static const char add[] = "INSERT INTO counters VALUES (?1, ?2) "
                              "ON CONFLICT (name) DO UPDATE SET value = value + ?2";
    const Pending *pending = context;
    for (Counter c = 0; c < COUNTER_COUNT; c++)
        if (pending->counts[c])
            database_run(db, add, "ti", counter_name(c), pending->counts[c]);
    for (size_t i = 0; i < pending->use_count; i++)
        write_use(db, &pending->uses[i]);
}

/* What has collected so far is forgotten if the change is made, and else kept for the next time. */
static bool settle(Cache *cache, void (*change)(Database *db, void *pending), Error *error) {
    Pending pending = {.uses = cache->uses};
    uv_mutex_lock(&cache->flushing);
    uv_mutex_lock(&cache->noting);
    memcpy(pending.counts, cache->counts, sizeof pending.counts);
    pending.use_count = cache->uses_taken = cache->use_count;
    uv_mutex_unlock(&cache->noting);

    bool written = cache_write(cache, change, &pending, error);

    uv_mutex_lock(&cache->noting);
    if (written) {
        for (Counter c = 0; c < COUNTER_COUNT; c++)
            cache->counts[c] -= pending.counts[c];
        cache->use_count -= pending.use_count;
        memmove(cache->uses, &cache->uses[pending.use_count], cache->use_count * sizeof(Use));
    }
    cache->uses_taken = 0;
    uv_mutex_unlock(&cache->noting);
    uv_mutex_unlock(&cache->flushing);
    return written;
}

bool cache_flush(Cache *cache) {
    Error ignored;
    settle(cache, write_pending, &ignored);
    return cache_trim(cache);
}

static void write_zeros(Database *db, void *pending) {
    write_pending(db, pending);
    database_execute(db, "DELETE FROM counters; DELETE FROM jobs");
}

bool cache_zero(Cache *cache, Error *error) {
    return settle(cache, write_zeros, error);
}

void cache_read_counts(Cache *cache, Database *db, int64_t counts[COUNTER_COUNT]) {
    uv_mutex_lock(&cache->flushing);
    for (Counter c = 0; c < COUNTER_COUNT; c++)
        counts[c] =
            database_number(db, "SELECT value FROM counters WHERE name = ?", "t", counter_name(c));
    uv_mutex_lock(&cache->noting);
    for (Counter c = 0; c < COUNTER_COUNT; c++)
        counts[c] = (int64_t)((uint64_t)counts[c] + (uint64_t)cache->counts[c]);
    uv_mutex_unlock(&cache->noting);
    uv_mutex_unlock(&cache->flushing);
}
