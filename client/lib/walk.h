/* Doing a plan's steps, one at a time. Every function here may fail the arena. */
#pragma once

#include "client/lib/conditions.h"

typedef struct {
    Scratch scratch; /* first, so that its `take` can find the rest */
    Arena *arena;
    Device *device;
    Host *host;
    void *stream;
    Invocation *call;
    Fit fit;
    Memory *buffers;
    const Step *step; /* the one that is running */
    Memory scratch_memory;
    size_t most_scratch; /* bytes */
    Error cause;
} Walk;

void walk_step(Walk *w, const Step *step);
/* These two take a buffer's number. */
void walk_allocate(Walk *w, uint32_t number);
void walk_free(Walk *w, uint32_t number);

/* Raises `cause` unless `done`. */
void walk_require(Walk *w, bool done);
void walk_resolve(const Walk *w, const View *view, Tensor *tensor);
void walk_release(Walk *w, Memory *memory);
/* Scratch.take, from the host. */
void *walk_allocate_scratch(Scratch *scratch, size_t bytes, Error *error);
