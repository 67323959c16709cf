/* Where the buffers of one CUDA graph lie. It cannot call the allocator, so each gets an offset. */
#pragma once

#include "client/lib/run/executor.h"

/* The steps that make and free a buffer, each counted from 1. */
typedef struct {
    size_t birth; /* 0 for an input */
    size_t death; /* SIZE_MAX if it outlives the plan */
} Lifetime;

/* A buffer that lives and dies within a segment: in the workspace, or in one of the segment's
 * results before that is written. */
typedef struct {
    uint32_t buffer, home; /* `home` is that result, or IN_WORKSPACE */
    size_t offset, end;
} Local;

#define IN_WORKSPACE UINT32_MAX

typedef LIST(Local) Locals;

/* To the alignment that PyTorch's allocator gives. */
static inline size_t locals_round_up(size_t bytes) {
    return (bytes + 511) / 512 * 512;
}

/* For the buffers that the steps from `first` to before `end` both allocate and free. `lifetimes`
 * is by buffer. It may fail the arena. */
Locals locals_place(Arena *arena, const Executor *e, const Lifetime *lifetimes, size_t first,
                    size_t end);
/* How much of the workspace they take. */
size_t locals_workspace_bytes(Locals locals);
