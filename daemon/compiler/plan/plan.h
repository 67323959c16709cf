/* From groups to the artifact: kernels, the steps that run them, and the memory between steps. */
#pragma once

#include "daemon/compiler/emit/emit.h"

typedef struct Buffer Buffer;
struct Buffer {
    DType dtype;
    const Expr *elements;
    int first, last;         /* the positions of the groups that fill it and that last use it */
    bool given;              /* by the caller, or by the step that fills it */
    bool returned;           /* it outlives the run */
    bool seen_by_client;     /* an opaque step may have kept it */
    Buffer *heir, *ancestor; /* the buffers that have its memory after and before it */
    int number;
};

typedef LIST(Buffer *) Buffers;

/* Chains buffers of one size whose lives do not overlap. `buffers` is in order of `first`. */
void reuse_buffers(Job *job, Buffers buffers, size_t steps);

/* `sources` gets one for each of the artifact's kernels. */
Artifact *plan_artifact(const Fusion *f, const char ***sources);
