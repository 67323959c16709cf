/* Finding a call's lane, and the counts that make a replayer give up. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/replay/lane.h"
#include "common/log.h"
#include "common/settings.h"

enum {
    FORGIVING_CALLS = 100, /* so many replays in a row take one recording off the count */
    MOST_FAILURES = 2,     /* another thread can spoil a capture, so one is tried again */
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
    if (r)
        *r = (Replayer){device,
                        mode,
                        limit,
                        counts ? counts : &r->own_counts,
                        .weight_sets = 1,
                        .lock = PTHREAD_MUTEX_INITIALIZER};
    return r;
}

static void free_idle_lanes(Replayer *r) {
    for (size_t i = 0; i < MAX_LANES; i++) {
        pthread_mutex_lock(&r->lock);
        Lane *lane = r->lanes[i] && !r->lanes[i]->is_busy ? r->lanes[i] : NULL;
        if (lane)
            r->lanes[i] = NULL;
        pthread_mutex_unlock(&r->lock);
        if (lane)
            lane_free(lane);
    }
}

void replayer_free(Replayer *r) {
    Error ignored;
    if (!r)
        return;
    bool entered = r->device->methods->enter(r->device, &ignored);
    free_idle_lanes(r);
    if (entered)
        r->device->methods->leave(r->device);
    pthread_mutex_destroy(&r->lock);
    free(r);
}

const char *replayer_reason(const Replayer *r, int *input) {
    *input = r->input;
    return r->reason;
}

/* The caller holds the lock. */
static void give_up(Replayer *r, const Walk *w, int input, const char *what, const char *why) {
    if (atomic_exchange(&r->has_given_up, true))
        return;
    snprintf(r->reason, sizeof r->reason, "%s: %.160s", what, why);
    r->input = input;
    r->counts->skips++;
    w->call->gave_up = true;
}

bool replayer_charge(Lane *lane, const Walk *w, int input, const char *reason) {
    Replayer *r = lane->owner;
    log_line(LOG_DEBUG, "a CUDA graph must be recorded again: %s", reason);
    pthread_mutex_lock(&r->lock);
    r->unexpected += !lane->was_charged;
    r->quiet_calls = 0;
    if (r->unexpected > r->limit)
        give_up(r, w, input, "too many re-recordings", reason);
    pthread_mutex_unlock(&r->lock);
    lane->was_charged = true;
    return !r->has_given_up;
}

void replayer_note_failure(Lane *lane, const Walk *w, const Error *error) {
    Replayer *r = lane->owner;
    log_line(LOG_INFO, "cannot record a CUDA graph: %s", error->message);
    pthread_mutex_lock(&r->lock);
    if (++r->failures > MOST_FAILURES)
        give_up(r, w, -1, "recording fails", error->message);
    pthread_mutex_unlock(&r->lock);
}

uint64_t replayer_thread(void) {
    static atomic_ullong threads;
    static _Thread_local uint64_t number;
    return number ? number : (number = ++threads);
}

/* A lane with recordings stays, so that more sizes than lanes cause no churn. */
static Lane **find_room(Replayer *r) {
    Lane **best = NULL;
    for (Lane **at = r->lanes; at < r->lanes + MAX_LANES; at++) {
        if (!*at)
            return at;
        if (!(*at)->is_busy && (*at)->state != RECORDING &&
            (!best || (*at)->last_used < (*best)->last_used))
            best = at;
    }
    return best;
}

static Lane *find_lane(Replayer *r, const LaneKey *key, const int64_t *symbols) {
    size_t bytes = key->plan->n_symbols * sizeof *symbols;
    for (size_t i = 0; i < MAX_LANES; i++) {
        Lane *lane = r->lanes[i];
        if (lane && !memcmp(&lane->key, key, sizeof *key) && !memcmp(lane->symbols, symbols, bytes))
            return lane;
    }
    Lane **room = find_room(r);
    Lane *lane = room ? malloc(sizeof *lane + bytes) : NULL;
    if (!lane)
        return NULL;
    free(*room);
    *lane = (Lane){r, *key};
    memcpy(lane->symbols, symbols, bytes);
    return *room = lane;
}

/* Whether no other lane of this plan is recording, or might be about to. */
static bool is_first(const Replayer *r, const Lane *lane) {
    for (size_t i = 0; i < MAX_LANES; i++) {
        const Lane *other = r->lanes[i];
        if (other && other != lane && other->key.plan == lane->key.plan &&
            (other->is_busy || other->state == RECORDING))
            return false;
    }
    return true;
}

Lane *replayer_enter(Walk *w) {
    Replayer *r = w->call->replayer;
    LaneKey key = {w->fit.plan, 0, w->host->library_settings};
    if (!r || r->mode == REPLAY_NEVER || r->has_given_up ||
        !w->device->methods->identify(w->device, w->stream, &key.stream))
        return NULL;
    pthread_mutex_lock(&r->lock);
    Lane *lane = find_lane(r, &key, w->fit.symbols);
    if (lane)
        lane->last_used = ++r->clock;
    bool is_ours = lane && !lane->is_busy && lane->state != PLAIN;
    bool first = is_ours && lane->state == WARM && is_first(r, lane);
    if (is_ours)
        lane->is_busy = true;
    pthread_mutex_unlock(&r->lock);
    if (!is_ours)
        return NULL;
    if (lane->state == WARM)
        lane_prepare(lane, w, first);
    lane->ahead = lane->division.stretches.count;
    lane->was_charged = lane->has_replayed = false;
    return lane;
}

void replayer_leave(Lane *lane, const Walk *w, bool done) {
    Replayer *r = lane->owner;
    if (lane->state == COLD && done) {
        lane->state = WARM;
        lane->first_thread = replayer_thread();
        lane->ground.scratch_bytes = w->most_scratch;
    }
    pthread_mutex_lock(&r->lock);
    if (lane->has_replayed && r->unexpected && ++r->quiet_calls % FORGIVING_CALLS == 0)
        r->unexpected--;
    lane->is_busy = false;
    pthread_mutex_unlock(&r->lock);
    if (r->has_given_up)
        free_idle_lanes(r);
}
