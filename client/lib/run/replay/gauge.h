/* Finds out whether a CUDA graph would speed a plan up, by timing its first calls on the host and
 * on the GPU. It never waits for the GPU: a call's figures are read by a later one. */
#pragma once

#include "client/lib/run/executor.h"

typedef enum { UNDECIDED, WORTH_RECORDING, NOT_WORTH_RECORDING } Verdict;

typedef struct {
    void *start, *end; /* the device's marks around the call that is being measured */
    size_t launches;
    double host_seconds, clock;
    bool has_caught_up; /* the GPU, with the host */
    int samples, points;
} Gauge;

/* At the start of a call. While it is undecided, the call may be measured. */
Verdict gauge_begin_call(Gauge *gauge, const Executor *e);
/* After each of the call's steps. */
void gauge_note_step(Gauge *gauge, const Executor *e);
void gauge_end_call(Gauge *gauge, const Executor *e, bool done);
void gauge_drop_marks(Gauge *gauge, Device *device);
