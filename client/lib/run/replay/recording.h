/* One segment as a CUDA graph, at one set of addresses. Each function takes an executor that has
 * reached the segment, and has allocated its results. */
#pragma once

#include "client/lib/run/replay/segments.h"

typedef struct Recording {
    struct Recording *next;
    void *graph;
    void *addresses[]; /* by port: a stage, or else the buffer's own */
} Recording;

/* Where the locals are. Products' scratch memory comes after them. */
typedef struct {
    Workspace *workspace;
    size_t local_bytes, scratch_bytes;
} Backing;

/* Runs nothing, so after a failure the steps can still be done plainly. The caller holds the
 * device's `capturing`. */
Recording *recording_make(const Executor *e, const Segment *s, const Backing *backing,
                          Error *error);
void recording_free(Device *device, Recording *recording);

bool recording_can_stage(const Port *port, const void *address);
/* Whether the recording cannot serve this call on account of port number `port`. */
bool recording_differs(const Recording *recording, const Executor *e, const Segment *s,
                       size_t port);
/* Does the segment's work, and frees what it is done with. Fails the walk's arena. */
void recording_replay(const Recording *recording, Executor *e, const Segment *s);
