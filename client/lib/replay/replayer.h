/* The CUDA graphs of one compiled function: when to record, what to keep, and when to give up.
 * docs/cuda-graphs.md states the policy. */
#pragma once

#include "client/lib/walk.h"

typedef enum { REPLAY_NEVER, REPLAY_ALWAYS, REPLAY_IF_LAUNCH_BOUND } ReplayMode;
enum { DEFAULT_RERECORD_LIMIT = 128 };

typedef struct {
    atomic_ullong records, replays, skips;
} ReplayCounts;

typedef struct Replayer Replayer;
typedef struct Lane Lane;

/* As GCD_CUDAGRAPHS has it. */
bool replayer_default_mode(ReplayMode *mode, Error *error);
/* It must not outlast the programs that it runs, other than to be freed. `counts` may be NULL. */
Replayer *replayer_new(Device *device, ReplayMode mode, uint64_t limit, ReplayCounts *counts);
void replayer_free(Replayer *replayer);
/* After it has given up: why, and the position of the input at fault or -1. */
const char *replayer_reason(const Replayer *replayer, int *input);

/* A call between these two has the lane to itself. NULL means plain launches. */
Lane *replayer_enter(Walk *w);
void replayer_leave(Lane *lane, const Walk *w, bool done);
/* Runs the stretch that starts at this step, if one does. Returns the step to go on from. */
size_t replayer_run(Lane *lane, Walk *w, size_t step);
