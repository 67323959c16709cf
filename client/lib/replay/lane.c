/* Inside a lane: finding the recording that fits a call's addresses, or deciding to make one. */
#include "client/lib/replay/lane.h"

#include <stdlib.h>

#include "common/log.h"

enum {
    LEAST_LAUNCHES = 4,       /* a shorter stretch is as quick without a graph */
    BYTES_A_LAUNCH = 4 << 10, /* what the driver keeps of each, on an H100 */
    SMALL = 256 << 10,        /* bytes: a port that is staged as soon as it moves */
    LEAST_STAGES = 4,         /* that any stretch may have */
    EXPECTED_RECORDINGS = 4,  /* of a stretch for one module: allocators go round a few addresses */
};

static bool has_room(const Lane *lane, size_t bytes) {
    return lane->owner->device->recorded_bytes + bytes <= MAX_RECORDED_BYTES;
}

static void hold(Lane *lane, size_t bytes) {
    lane->bytes += bytes;
    lane->owner->device->recorded_bytes += bytes;
}

typedef struct {
    Lane *lane;
    const Walk *w;
} Preparation;

static void divide(void *context) {
    const Preparation *p = context;
    Lane *lane = p->lane;
    size_t least = lane->owner->mode == REPLAY_ALWAYS ? 1 : LEAST_LAUNCHES, ports = 0;
    lane->division = stretches_divide(&lane->arena, p->w, least);
    EACH (s, lane->division.stretches)
        ports += s->ports.count;
    lane->stages.at = NEW_ARRAY(&lane->arena, Workspace *, ports);
}

/* Whoever forces graphs gets them for a plan's first sizes, however much memory that takes. */
void lane_prepare(Lane *lane, const Walk *w, bool is_first) {
    Ground *ground = &lane->ground;
    bool is_forced = lane->owner->mode == REPLAY_ALWAYS, is_exempt = is_forced && is_first;
    Error ignored;
    bool is_worth_it = (is_forced || stretches_are_launch_bound(w)) &&
                       arena_try(&lane->arena, divide, &(Preparation){lane, w}, &ignored) &&
                       lane->division.stretches.count;
    ground->local_bytes = lane->division.local_bytes;
    size_t bytes = ground->local_bytes + ground->scratch_bytes;
    if (is_worth_it && (is_exempt || has_room(lane, bytes + lane->division.delayed_bytes)))
        ground->workspace = w->host->reserve(w->host, bytes + 1);
    lane->state = ground->workspace ? RECORDING : PLAIN;
    if (ground->workspace) {
        hold(lane, is_exempt ? 0 : bytes);
    } else {
        arena_free(&lane->arena);
        lane->division = (Division){0};
    }
}

static void drop(Lane *lane, const Stretch *s, Recording **link) {
    Recording *recording = *link;
    *link = recording->next;
    recording_free(lane->owner->device, recording);
    lane->owner->recordings--;
    hold(lane, -(s->launches * BYTES_A_LAUNCH));
}

void lane_free(Lane *lane) {
    EACH (s, lane->division.stretches)
        while (s->recordings)
            drop(lane, s, &s->recordings);
    EACH (stage, lane->stages)
        stage->free(stage);
    if (lane->ground.workspace)
        lane->ground.workspace->free(lane->ground.workspace);
    hold(lane, -lane->bytes);
    arena_free(&lane->arena);
    free(lane);
}

/* The first port on whose account the recording does not fit, or NULL. */
static const Port *misfit(const Recording *r, const Walk *w, const Stretch *s, bool only_static) {
    for (size_t i = 0; i < s->ports.count; i++)
        if ((s->ports.at[i].is_static || !only_static) && recording_differs(r, w, s, i))
            return &s->ports.at[i];
    return NULL;
}

/* It becomes the stretch's first. */
static Recording *find(const Walk *w, Stretch *s, bool only_static) {
    Recording **link = &s->recordings;
    while (*link && misfit(*link, w, s, only_static))
        link = &(*link)->next;
    Recording *found = *link;
    if (found) {
        *link = found->next;
        found->next = s->recordings;
        s->recordings = found;
    }
    return found;
}

/* Gives stages to the small ports that have moved since `last`, as long as the copies are few
 * beside the launches. If `is_last_resort` they may cost as much, and results may be large. Returns
 * a port that is left without, or NULL. */
static const Port *stage(Lane *lane, const Walk *w, Stretch *s, const Recording *last,
                         bool is_last_resort) {
    const Port *left = NULL;
    size_t stages = 0, most = LEAST_STAGES + (is_last_resort ? 2 * s->launches : s->launches / 4);
    for (size_t i = 0; i < s->ports.count; i++)
        stages += s->ports.at[i].stage != NULL;
    for (size_t i = 0; i < s->ports.count; i++) {
        Port *p = &s->ports.at[i];
        if (!recording_differs(last, w, s, i) || recording_can_stage(p, w->buffers[p->buffer].data))
            continue;
        bool may = p->may_be_staged && !p->stage && stages < most &&
                   (p->bytes <= SMALL || (is_last_resort && p->is_result)) &&
                   has_room(lane, p->bytes);
        Workspace *made = may ? w->host->reserve(w->host, p->bytes) : NULL;
        if (made) {
            lane->stages.at[lane->stages.count++] = made;
            hold(lane, p->bytes);
            p->stage = made->data;
            stages++;
        } else if (!left || (left->is_result && !p->is_result)) {
            left = p;
        }
    }
    return left;
}

static size_t count_recordings(const Stretch *s) {
    size_t count = 0;
    for (const Recording *r = s->recordings; r; r = r->next)
        count++;
    return count;
}

/* Whether the stretch may be recorded for this call's addresses. */
static bool admit(Lane *lane, const Walk *w, Stretch *s) {
    Replayer *r = lane->owner;
    Weights weights = w->host->weights ? w->host->weights(w->host) : (Weights){-1};
    if (weights.sets > r->weight_sets)
        r->weight_sets = weights.sets;
    const Recording *last = w->host->weights ? find(w, s, true) : s->recordings;
    if (!last && s->recordings && weights.moved >= 0) {
        stage(lane, w, s, s->recordings, false);
        return replayer_charge(lane, w, weights.moved, "a static input keeps moving");
    }
    bool is_expected = count_recordings(s) < EXPECTED_RECORDINGS * r->weight_sets;
    const Port *moved = last ? stage(lane, w, s, last, !is_expected) : NULL;
    if (!moved || is_expected)
        return true;
    if (moved->buffer < w->call->input_count)
        return replayer_charge(lane, w, (int)moved->buffer, "an input keeps moving");
    return replayer_charge(lane, w, -1, "the allocator keeps moving the results");
}

/* At a cap, the stretch's least recently used recording makes way. */
static bool make_room(Lane *lane, const Walk *w, Stretch *s) {
    if (lane->owner->recordings < MAX_RECORDINGS && has_room(lane, s->launches * BYTES_A_LAUNCH))
        return true;
    Recording **link = &s->recordings;
    if (!*link || !replayer_charge(lane, w, -1, "there are too many sets of addresses to keep"))
        return false;
    while ((*link)->next)
        link = &(*link)->next;
    drop(lane, s, link);
    return true;
}

/* A library's caches are each thread's own, and a capture is no place to fill them. So a thread
 * does a stretch plainly before it records it. */
static bool is_known_here(const Lane *lane, Stretch *s) {
    uint64_t thread = replayer_thread();
    bool known = !lane->key.library_settings || thread == lane->first_thread;
    for (size_t i = 0; i < COUNT_OF(s->threads); i++)
        known |= s->threads[i] == thread;
    if (!known)
        s->threads[s->thread_count++ % COUNT_OF(s->threads)] = thread;
    return known;
}

static Recording *record(Lane *lane, const Walk *w, Stretch *s) {
    Replayer *r = lane->owner;
    size_t pool_bytes = lane->ground.pool_bytes;
    Error error;
    if (!is_known_here(lane, s) || !admit(lane, w, s) || !make_room(lane, w, s) ||
        pthread_mutex_trylock(w->device->capturing))
        return NULL;
    Recording *made = recording_make(w, s, &lane->ground, &error);
    pthread_mutex_unlock(w->device->capturing);
    hold(lane, lane->ground.pool_bytes - pool_bytes);
    if (!made) {
        replayer_note_failure(lane, w, &error);
        return NULL;
    }
    log_line(LOG_DEBUG, "recorded %zu launches as a CUDA graph", s->launches);
    hold(lane, s->launches * BYTES_A_LAUNCH);
    r->recordings++;
    r->counts->records++;
    made->next = s->recordings;
    return s->recordings = made;
}

size_t replayer_run(Lane *lane, Walk *w, size_t step) {
    Stretch *s = lane->ahead ? lane->division.stretches.at[lane->ahead - 1] : NULL;
    if (!s || s->first != step || lane->owner->has_given_up)
        return step;
    lane->ahead--;
    w->step = NULL;
    w->call->began |= step > 0;
    for (size_t i = 0; i < s->ports.count; i++)
        if (s->ports.at[i].is_result)
            walk_allocate(w, s->ports.at[i].buffer);
    const Recording *found = find(w, s, false), *recording = found ? found : record(lane, w, s);
    if (recording) {
        recording_replay(recording, w, s);
        lane->has_replayed |= found != NULL;
        lane->owner->counts->replays += found != NULL;
        return s->end;
    }
    for (size_t i = 0; i < s->ports.count; i++)
        if (s->ports.at[i].is_result)
            walk_free(w, s->ports.at[i].buffer);
    return step;
}
