/* The CUDA graphs of one compiled function: when to record, what to keep, and when to give up.
 * docs/cuda-graphs.md states the policy. */
#pragma once

#include "client/lib/run/replay/bucket.h"

typedef struct Replayer Replayer;

/* As GCD_CUDAGRAPHS has it. */
bool replayer_default_mode(ReplayMode *mode, Error *error);
/* It must not outlast the programs that it runs, other than to be freed. `counts` may be NULL. */
Replayer *replayer_new(Device *device, ReplayMode mode, uint64_t limit, ReplayCounts *counts);
void replayer_free(Replayer *replayer);
/* After it has given up: why, and the position of the input at fault or -1. */
const char *replayer_reason(const Replayer *replayer, int *input);

/* A call between these two has the bucket to itself. NULL means plain launches. */
Bucket *replayer_enter(Executor *e);
void replayer_leave(Bucket *bucket, const Executor *e, bool done);
