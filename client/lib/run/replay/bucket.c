/* Inside a bucket: finding the recording that fits a call's addresses, or deciding to make one. */
#include "client/lib/run/replay/bucket.h"

#include <stdlib.h>

#include "client/lib/run/replay/coalesce.h"
#include "client/lib/run/replay/staging.h"
#include "client/lib/run/replay/tokens.h"
#include "common/log.h"

enum {
    MAX_RECORDINGS = 1024,           /* of a replayer */
    MAX_RECORDED_LAUNCHES = 1 << 16, /* likewise. On an H100 the driver keeps 4 KiB for each */
    LEAST_LAUNCHES = 4,              /* a shorter segment is as quick without a graph */
    EXPECTED_RECORDINGS = 4, /* of a segment for one module: allocators go round a few addresses */
};

typedef struct {
    Bucket *bucket;
    const Executor *e;
} Task;

static void divide(void *context) {
    const Task *t = context;
    Bucket *bucket = t->bucket;
    size_t least = bucket->policy->mode == REPLAY_ALWAYS ? 1 : LEAST_LAUNCHES;
    bucket->segmentation = segments_divide(&bucket->arena, t->e, bucket->tokens, least);
    EACH (s, bucket->segmentation.segments)
        coalesce_saved(&bucket->arena, t->e, s, bucket->segmentation.most_delayed);
}

static void drop(Bucket *bucket, const Segment *s, Recording **link) {
    Recording *recording = *link;
    *link = recording->next;
    recording_free(bucket->device, recording);
    bucket->policy->recordings--;
    bucket->policy->recorded_launches -= s->launches;
}

static void drop_all(Bucket *bucket) {
    EACH (s, bucket->segmentation.segments)
        while (s->recordings)
            drop(bucket, s, &s->recordings);
}

static void become_plain(Bucket *bucket) {
    gauge_drop_marks(&bucket->gauge, bucket->device);
    drop_all(bucket);
    EACH (s, bucket->segmentation.segments)
        staging_free(s);
    if (bucket->share)
        share_leave(bucket->share, bucket);
    arena_free(&bucket->arena);
    bucket->segmentation = (Segmentation){0};
    bucket->share = NULL;
    bucket->tokens = NULL;
    bucket->state = PLAIN;
}

void bucket_free(Bucket *bucket) {
    become_plain(bucket);
    free(bucket);
}

static void decide(Bucket *bucket, const Executor *e) {
    bool is_forced = bucket->policy->mode == REPLAY_ALWAYS;
    Verdict verdict = is_forced ? WORTH_RECORDING : gauge_begin_call(&bucket->gauge, e);
    Error ignored;
    if (verdict == WORTH_RECORDING &&
        arena_try(&bucket->arena, divide, &(Task){bucket, e}, &ignored) &&
        bucket->segmentation.segments.count &&
        (bucket->share = share_join(bucket->device, bucket->key.stream)))
        bucket->state = RECORDING;
    else if (verdict != UNDECIDED)
        become_plain(bucket);
}

static void take_slab(Bucket *bucket, const Executor *e) {
    size_t bytes = bucket->segmentation.local_bytes + bucket->scratch_bytes;
    if (!(bucket->slab = share_take(bucket->share, bucket, e->host, bytes))) {
        become_plain(bucket);
    } else if (bucket->slab->serial != bucket->slab_serial) {
        drop_all(bucket);
        bucket->slab_serial = bucket->slab->serial;
    }
}

/* A number that no other thread has or will have. */
static uint64_t thread_number(void) {
    static atomic_ullong threads;
    static _Thread_local uint64_t number;
    return number ? number : (number = ++threads);
}

void bucket_begin_call(Bucket *bucket, const Executor *e) {
    if (bucket->state == WARM)
        decide(bucket, e);
    if (bucket->state == RECORDING)
        take_slab(bucket, e);
    bucket->ahead = bucket->segmentation.segments.count;
    bucket->was_charged = bucket->has_replayed = false;
}

static void learn_tokens(void *context) {
    const Task *t = context;
    tokens_learn(&t->bucket->arena, t->e, &t->bucket->tokens);
}

void bucket_note_step(Bucket *bucket, const Executor *e) {
    Error ignored; /* a step whose tokens are unknown is not captured */
    if (bucket->state == COLD && bucket->key.library_settings && step_kind(e->step) == STEP_LIBRARY)
        arena_try(&bucket->arena, learn_tokens, &(Task){bucket, e}, &ignored);
    gauge_note_step(&bucket->gauge, e);
}

void bucket_end_call(Bucket *bucket, const Executor *e, bool done) {
    gauge_end_call(&bucket->gauge, e, done);
    if (bucket->state == COLD && done) {
        bucket->state = WARM;
        bucket->first_thread = thread_number();
        bucket->scratch_bytes = e->most_scratch;
    }
    if (bucket->has_replayed)
        policy_note_replay(bucket->policy);
    share_put_back(bucket->slab);
    bucket->slab = NULL;
}

/* The first port on whose account the recording does not fit, or NULL. */
static const Port *misfit(const Recording *r, const Executor *e, const Segment *s,
                          bool only_static) {
    for (size_t i = 0; i < s->ports.count; i++)
        if ((s->ports.at[i].is_static || !only_static) && recording_differs(r, e, s, i))
            return &s->ports.at[i];
    return NULL;
}

/* It becomes the segment's first. */
static Recording *find(const Executor *e, Segment *s, bool only_static) {
    Recording **link = &s->recordings;
    while (*link && misfit(*link, e, s, only_static))
        link = &(*link)->next;
    Recording *found = *link;
    if (found) {
        *link = found->next;
        found->next = s->recordings;
        s->recordings = found;
    }
    return found;
}

static size_t count_recordings(const Segment *s) {
    size_t count = 0;
    for (const Recording *r = s->recordings; r; r = r->next)
        count++;
    return count;
}

/* A call counts once, however many of its segments are recorded again. */
static bool charge(Bucket *bucket, const Executor *e, int input, const char *reason) {
    bool is_new = !bucket->was_charged;
    bucket->was_charged = true;
    return policy_charge(bucket->policy, e, is_new, input, reason);
}

/* Whether the segment may be recorded for this call's addresses. */
static bool admit(Bucket *bucket, const Executor *e, Segment *s) {
    ReplayPolicy *policy = bucket->policy;
    Weights weights = e->host->weights ? e->host->weights(e->host) : (Weights){-1};
    if (weights.sets > policy->weight_sets)
        policy->weight_sets = weights.sets;
    const Recording *last = e->host->weights ? find(e, s, true) : s->recordings;
    if (!last && s->recordings && weights.moved >= 0) {
        staging_add(e, s, s->recordings, false);
        return charge(bucket, e, weights.moved, "a static input keeps moving");
    }
    size_t patience = last && staging_is_costly(e, s, last) ? 2 : 1;
    bool is_expected = count_recordings(s) < patience * EXPECTED_RECORDINGS * policy->weight_sets;
    const Port *moved = last ? staging_add(e, s, last, !is_expected) : NULL;
    if (!moved || is_expected)
        return true;
    if (moved->buffer < e->call->input_count)
        return charge(bucket, e, (int)moved->buffer, "an input keeps moving");
    return charge(bucket, e, -1, "the allocator keeps moving the results");
}

/* At a cap, the segment's least recently used recording makes way. */
static bool make_room(Bucket *bucket, const Executor *e, Segment *s) {
    if (bucket->policy->recordings < MAX_RECORDINGS &&
        bucket->policy->recorded_launches + s->launches <= MAX_RECORDED_LAUNCHES)
        return true;
    Recording **link = &s->recordings;
    if (!*link || !charge(bucket, e, -1, "there are too many sets of addresses to keep"))
        return false;
    while ((*link)->next)
        link = &(*link)->next;
    drop(bucket, s, link);
    return true;
}

/* A library's caches are each thread's own, and a capture is no place to fill them. So a thread
 * does a segment plainly before it records it. */
static bool is_known_here(const Bucket *bucket, Segment *s) {
    uint64_t thread = thread_number();
    bool known = !bucket->key.library_settings || thread == bucket->first_thread;
    for (size_t i = 0; i < COUNT_OF(s->threads); i++)
        known |= s->threads[i] == thread;
    if (!known)
        s->threads[s->thread_count++ % COUNT_OF(s->threads)] = thread;
    return known;
}

static Recording *record(Bucket *bucket, const Executor *e, Segment *s) {
    ReplayPolicy *policy = bucket->policy;
    Backing backing = {bucket->slab->workspace, bucket->segmentation.local_bytes,
                       bucket->scratch_bytes};
    Error error = {0};
    if (!is_known_here(bucket, s) || !admit(bucket, e, s) || !make_room(bucket, e, s) ||
        pthread_mutex_trylock(e->device->capturing))
        return NULL;
    Recording *made = recording_make(e, s, &backing, &error);
    pthread_mutex_unlock(e->device->capturing);
    if (error.code)
        policy_note_failure(policy, e, &error);
    if (!made)
        return NULL;
    log_line(LOG_DEBUG, "recorded %zu launches as a CUDA graph", s->launches);
    policy->recorded_launches += s->launches;
    policy->recordings++;
    policy->counts->records++;
    made->next = s->recordings;
    return s->recordings = made;
}

static bool locate_tokens(Executor *e, const Segment *s) {
    for (size_t i = 0; i < s->ports.count; i++) {
        const Port *p = &s->ports.at[i];
        if (p->token && !p->is_result && !tokens_locate(e, p->buffer, p->token))
            return false;
    }
    return true;
}

static void allocate_results(Executor *e, const Segment *s) {
    coalesce_allocate(e, s);
    for (size_t i = 0; i < s->ports.count; i++) {
        const Port *p = &s->ports.at[i];
        if (p->is_result && p->token)
            executor_require(
                e, e->host->make_token(e->host, p->token, &e->buffers[p->buffer], &e->cause));
        else if (p->is_result && !e->buffers[p->buffer].handle)
            executor_allocate(e, p->buffer);
    }
}

size_t bucket_run(Bucket *bucket, Executor *e, size_t step) {
    Segment *s = bucket->ahead ? bucket->segmentation.segments.at[bucket->ahead - 1] : NULL;
    if (!s || s->first != step || bucket->policy->has_given_up)
        return step;
    bucket->ahead--;
    e->step = NULL;
    e->call->began |= step > 0;
    if (!locate_tokens(e, s))
        return step;
    allocate_results(e, s);
    const Recording *found = find(e, s, false), *recording = found ? found : record(bucket, e, s);
    if (recording) {
        recording_replay(recording, e, s);
        bucket->has_replayed |= found != NULL;
        bucket->policy->counts->replays += found != NULL;
        return s->end;
    }
    for (size_t i = 0; i < s->ports.count; i++)
        if (s->ports.at[i].is_result)
            executor_free(e, s->ports.at[i].buffer);
    return step;
}
