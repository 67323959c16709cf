/* How a plan, at one call's sizes, divides into the stretches that CUDA graphs can hold. */
#pragma once

#include "client/lib/walk.h"

/* A buffer that a stretch uses and that lives outside it too, at an address which each call
 * chooses. That address is part of a recording, unless the port has a stage: a fixed place that
 * the buffer is copied to or from. */
typedef struct {
    uint32_t buffer;
    size_t bytes;
    bool is_result; /* the stretch fills it */
    bool is_static;
    bool may_be_staged;
    char *stage;
} Port;

/* A buffer that lives and dies within a stretch: in the workspace, or in one of the stretch's
 * results before that is written. */
typedef struct {
    uint32_t buffer, home; /* `home` is that result, or IN_WORKSPACE */
    size_t offset, end;
} Local;

#define IN_WORKSPACE UINT32_MAX

typedef struct {
    size_t first, end; /* steps */
    size_t launches;
    LIST(Port) ports;
    LIST(Local) locals;
    LIST(uint32_t) dying;              /* the buffers from outside that it frees */
    struct Recording *recordings;      /* the last one used comes first */
    uint64_t threads[8], thread_count; /* the latest that have done it plainly */
} Stretch;

typedef struct {
    LIST(Stretch *) stretches; /* the plan's last comes first */
    size_t local_bytes;        /* enough for the locals of any one stretch */
    size_t delayed_bytes;      /* at most this is held longer than the plain steps would hold it */
} Division;

/* An estimate from sizes alone: whether the host takes longer to queue the steps than the GPU to
 * do them. */
bool stretches_are_launch_bound(const Walk *w);
/* Leaves out stretches with fewer than `least` launches. The result is in `arena`, which it may
 * fail. */
Division stretches_divide(Arena *arena, const Walk *w, size_t least);
