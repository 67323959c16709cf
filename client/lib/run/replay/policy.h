/* What all the buckets of one replayer answer to: when to record, and when recording has cost so
 * much that it is given up. Any thread may call these. */
#pragma once

#include "client/lib/run/executor.h"

typedef enum { REPLAY_NEVER, REPLAY_ALWAYS, REPLAY_IF_LAUNCH_BOUND } ReplayMode;
enum { DEFAULT_RERECORD_LIMIT = 128 };

typedef struct {
    atomic_ullong records, replays, skips;
} ReplayCounts;

typedef struct {
    ReplayMode mode;
    uint64_t limit; /* on unexpected recordings */
    ReplayCounts *counts;
    atomic_size_t recordings, recorded_launches, weight_sets;
    atomic_bool has_given_up;
    pthread_mutex_t lock; /* over the rest */
    uint64_t unexpected, quiet_calls, failures;
    char reason[256];
    int input; /* the position of the one at fault, or -1 */
} ReplayPolicy;

/* Notes why a segment must be recorded again. `is_new` is false if this call has already been
 * counted. False if the limit is passed. */
bool policy_charge(ReplayPolicy *policy, const Executor *e, bool is_new, int input,
                   const char *reason);
void policy_note_failure(ReplayPolicy *policy, const Executor *e, const Error *error);
/* For a call that has replayed a recording. */
void policy_note_replay(ReplayPolicy *policy);
