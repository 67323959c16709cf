/* One stretch as a CUDA graph, at one set of addresses. Each function takes a walk that has reached
 * the stretch, and has allocated its results. */
#pragma once

#include "client/lib/replay/stretches.h"

typedef struct Recording {
    struct Recording *next;
    void *graph;
    void *addresses[]; /* by port: a stage, or else the buffer's own */
} Recording;

/* Where the locals are. Products' scratch memory comes after them. */
typedef struct {
    Workspace *workspace;
    size_t local_bytes, scratch_bytes;
    size_t pool_bytes; /* what the host's library holds */
} Ground;

/* Runs nothing, so after a failure the steps can still be done plainly. The caller holds the
 * device's `capturing`. */
Recording *recording_make(const Walk *w, const Stretch *s, Ground *ground, Error *error);
void recording_free(Device *device, Recording *recording);

bool recording_can_stage(const Port *port, const void *address);
/* Whether the recording cannot serve this call on account of port number `port`. */
bool recording_differs(const Recording *recording, const Walk *w, const Stretch *s, size_t port);
/* Does the stretch's work, and frees what it is done with. Fails the walk's arena. */
void recording_replay(const Recording *recording, Walk *w, const Stretch *s);
