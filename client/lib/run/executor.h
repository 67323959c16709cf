/* Doing a plan's steps, one at a time. Every function here may fail the arena. */
#pragma once

#include "client/lib/run/conditions.h"
#include "common/plan/plan.h"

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
    bool has_left;       /* the device's context, and could not enter it again */
    bool follows_launch; /* the stream's latest work is one of this run's kernels */
} Executor;

void executor_step(Executor *e, const Step *step);
/* These three take a buffer's number. */
void executor_allocate(Executor *e, uint32_t number);
void executor_free(Executor *e, uint32_t number);
size_t executor_buffer_bytes(const Executor *e, uint32_t number);

/* Raises `cause` unless `done`. */
void executor_require(Executor *e, bool done);
void executor_resolve(const Executor *e, const View *view, Tensor *tensor);
void executor_release(Executor *e, Memory *memory);
/* Scratch.take, from the host. */
void *executor_allocate_scratch(Scratch *scratch, size_t bytes, Error *error);
