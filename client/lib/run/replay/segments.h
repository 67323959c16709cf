/* How a plan, at one call's sizes, divides into the segments that CUDA graphs can hold. */
#pragma once

#include "client/lib/run/replay/locals.h"

/* A buffer that a segment uses and that lives outside it too, at an address which each call
 * chooses. That address is part of a recording, unless the port is staged: given a fixed place that
 * the buffer is copied to or from. */
typedef struct {
    uint32_t buffer;
    size_t bytes;
    bool is_result; /* the segment fills it */
    bool is_static;
    bool may_be_staged;
    Workspace *stage;
    const Token *token; /* NULL unless it is one */
} Port;

/* Results that share one allocation, in this order. */
typedef struct {
    DType dtype;
    size_t bytes;
    LIST(size_t) ports;
} Coalesced;

typedef struct {
    size_t first, end; /* steps */
    size_t launches;
    LIST(Port) ports;
    LIST(Coalesced *) coalesced;
    Locals locals;
    LIST(uint32_t) dying;              /* the buffers from outside that it frees */
    struct Recording *recordings;      /* the last one used comes first */
    uint64_t threads[8], thread_count; /* the latest that have done it plainly */
} Segment;

typedef struct {
    LIST(Segment *) segments; /* the plan's last comes first */
    size_t local_bytes;       /* enough for the locals of any one segment */
    size_t most_delayed;      /* the bytes that may be held for longer than the plain steps would */
} Segmentation;

/* Leaves out segments with fewer than `least` launches. `tokens` is as tokens_learn() has left it.
 * The result is in `arena`, which it may fail. */
Segmentation segments_divide(Arena *arena, const Executor *e, const Token *const *tokens,
                             size_t least);
