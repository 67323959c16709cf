/* What the files of the replayer share. A lane holds the recordings of one plan at one set of sizes
 * on one stream. Since a stream runs them in turn, they share a workspace. */
#pragma once

#include "client/lib/replay/recording.h"
#include "client/lib/replay/replayer.h"

enum {
    MAX_LANES = 64,
    MAX_RECORDINGS = 1024,
    MAX_RECORDED_BYTES = 256 << 20, /* on a device */
};

/* It has no padding. */
typedef struct {
    const Plan *plan;
    uint64_t stream, library_settings;
} LaneKey;

struct Lane {
    Replayer *owner;
    LaneKey key;
    bool is_busy;
    uint64_t last_used;
    /* The rest belongs to the call that has made it busy. A first call is plain, so that libraries
     * make their choices outside a capture. */
    enum { COLD, WARM, PLAIN, RECORDING } state;
    uint64_t first_thread;
    Arena arena;
    Division division;
    Ground ground;
    LIST(Workspace *) stages;
    size_t bytes;                   /* its share of the device's `recorded_bytes` */
    size_t ahead;                   /* how many stretches this call has yet to reach */
    bool was_charged, has_replayed; /* in this call */
    int64_t symbols[];
};

struct Replayer {
    Device *device;
    ReplayMode mode;
    uint64_t limit;
    ReplayCounts *counts, own_counts;
    atomic_size_t recordings, weight_sets;
    atomic_bool has_given_up;
    pthread_mutex_t lock; /* over the rest. Nothing that may wait is done under it */
    Lane *lanes[MAX_LANES];
    uint64_t clock, unexpected, quiet_calls, failures;
    char reason[256];
    int input;
};

/* Makes a warm lane ready to record, or else plain. */
void lane_prepare(Lane *lane, const Walk *w, bool is_first);
void lane_free(Lane *lane);

/* A number that no other thread has or will have. */
uint64_t replayer_thread(void);
/* Counts an unexpected recording, once for each call. False if that passes the limit. */
bool replayer_charge(Lane *lane, const Walk *w, int input, const char *reason);
void replayer_note_failure(Lane *lane, const Walk *w, const Error *error);
