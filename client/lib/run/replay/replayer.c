/* Finding the bucket for a call. */
#include "client/lib/run/replay/replayer.h"

#include <stdlib.h>
#include <string.h>

#include "common/settings.h"

enum { MAX_BUCKETS = 64 };

struct Replayer {
    Device *device;
    ReplayPolicy policy;
    ReplayCounts own_counts;
    pthread_mutex_t lock; /* over the rest. Nothing that may wait is done under it */
    Bucket *buckets[MAX_BUCKETS];
    uint64_t clock;
};

bool replayer_default_mode(ReplayMode *mode, Error *error) {
    static const char *const names[] = {"0", "1", "auto"};
    const char *given = setting_variable("GCD_CUDAGRAPHS");
    for (*mode = REPLAY_NEVER; *mode <= REPLAY_IF_LAUNCH_BOUND; ++*mode)
        if (!strcmp(given ? given : "auto", names[*mode]))
            return true;
    return error_set(error, ERROR_INVALID, "GCD_CUDAGRAPHS must be auto, 0 or 1, not '%.40s'",
                     given);
}

Replayer *replayer_new(Device *device, ReplayMode mode, uint64_t limit, ReplayCounts *counts) {
    Replayer *r = malloc(sizeof *r);
    if (!r)
        return NULL;
    *r = (Replayer){device, .lock = PTHREAD_MUTEX_INITIALIZER};
    r->policy = (ReplayPolicy){mode, limit, counts ? counts : &r->own_counts, .weight_sets = 1,
                               .lock = PTHREAD_MUTEX_INITIALIZER};
    return r;
}

static void free_idle_buckets(Replayer *r) {
    for (size_t i = 0; i < MAX_BUCKETS; i++) {
        pthread_mutex_lock(&r->lock);
        Bucket *bucket = r->buckets[i] && !r->buckets[i]->is_busy ? r->buckets[i] : NULL;
        if (bucket)
            r->buckets[i] = NULL;
        pthread_mutex_unlock(&r->lock);
        if (bucket)
            bucket_free(bucket);
    }
}

void replayer_free(Replayer *r) {
    Error ignored;
    if (!r)
        return;
    bool entered = r->device->methods->enter(r->device, &ignored);
    free_idle_buckets(r);
    if (entered)
        r->device->methods->leave(r->device);
    pthread_mutex_destroy(&r->policy.lock);
    pthread_mutex_destroy(&r->lock);
    free(r);
}

const char *replayer_reason(const Replayer *r, int *input) {
    *input = r->policy.input;
    return r->policy.reason;
}

/* A bucket with recordings stays, so that more sizes than buckets cause no churn. */
static Bucket **find_room(Replayer *r) {
    Bucket **best = NULL;
    for (Bucket **at = r->buckets; at < r->buckets + MAX_BUCKETS; at++) {
        if (!*at)
            return at;
        if (!(*at)->is_busy && (*at)->state != RECORDING &&
            (!best || (*at)->last_used < (*best)->last_used))
            best = at;
    }
    return best;
}

static Bucket *find_bucket(Replayer *r, const BucketKey *key, const int64_t *symbols) {
    size_t bytes = key->plan->n_symbols * sizeof *symbols;
    for (size_t i = 0; i < MAX_BUCKETS; i++) {
        Bucket *bucket = r->buckets[i];
        if (bucket && !memcmp(&bucket->key, key, sizeof *key) &&
            !memcmp(bucket->symbols, symbols, bytes))
            return bucket;
    }
    Bucket **room = find_room(r);
    Bucket *bucket = room ? malloc(sizeof *bucket + bytes) : NULL;
    if (!bucket)
        return NULL;
    if (*room)
        bucket_free(*room);
    *bucket = (Bucket){r->device, &r->policy, *key};
    memcpy(bucket->symbols, symbols, bytes);
    return *room = bucket;
}

Bucket *replayer_enter(Executor *e) {
    Replayer *r = e->call->replayer;
    BucketKey key = {e->fit.plan, 0, e->host->library_settings};
    if (!r || r->policy.mode == REPLAY_NEVER || r->policy.has_given_up ||
        !e->device->methods->identify(e->device, e->stream, &key.stream))
        return NULL;
    pthread_mutex_lock(&r->lock);
    Bucket *bucket = find_bucket(r, &key, e->fit.symbols);
    if (bucket)
        bucket->last_used = ++r->clock;
    bool is_ours = bucket && !bucket->is_busy && bucket->state != PLAIN;
    if (is_ours)
        bucket->is_busy = true;
    pthread_mutex_unlock(&r->lock);
    if (!is_ours)
        return NULL;
    bucket_begin_call(bucket, e);
    return bucket;
}

void replayer_leave(Bucket *bucket, const Executor *e, bool done) {
    Replayer *r = e->call->replayer;
    bucket_end_call(bucket, e, done);
    pthread_mutex_lock(&r->lock);
    bucket->is_busy = false;
    pthread_mutex_unlock(&r->lock);
    if (r->policy.has_given_up)
        free_idle_buckets(r);
}
