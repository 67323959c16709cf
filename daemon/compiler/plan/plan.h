/* From groups to the artifact: kernels, the steps that run them, and the memory between steps. */
#pragma once

#include "daemon/compiler/emit/emit.h"
#include "daemon/compiler/fuse/fuse.h"

/* One step's work: a launch with a part for each group, or a single group that is no kernel. */
typedef struct {
    int position;
    Groups groups;
    LIST(Kernel *) kernels;
} Batch;

typedef LIST(Batch *) Batches;

/* It comes before the kernels are emitted. */
void choose_donors(const Fusion *f);
/* Emits the kernels, and gives each group its batch's position. */
Batches batch_kernels(const Fusion *f);
/* Of the launch's table; 0 if it needs none. */
int batch_capacity(const Batch *batch);

typedef struct Buffer Buffer;
struct Buffer {
    DType dtype;
    const Expr *elements;
    int first, last;         /* the positions of the groups that fill it and that last use it */
    bool given;              /* by the caller, or by the step that fills it */
    bool returned;           /* it outlives the run */
    bool seen_by_client;     /* an opaque step may have kept it */
    Buffer *heir, *ancestor; /* the buffers that have its memory after and before it */
    int number, call;
    int output; /* the first that lies in it, plus 1 */
};

typedef LIST(Buffer *) Buffers;

/* Chains buffers of one size whose lives do not overlap. `buffers` is in order of `first`. The
 * inputs that the plan frees count towards its peak, and are never reused. */
void reuse_buffers(Session *session, Buffers buffers, Buffers freed_inputs, size_t steps);

/* An artifact in the making. Its plans share their kernels. */
typedef struct {
    Artifact *artifact;
    LIST(const char *) sources; /* one for each of its kernels */
    Table numbers;              /* of the sources */
    size_t picked;              /* of the options' picks */
} Assembly;

Plan *make_plan(const Fusion *f, Assembly *assembly);
/* See Choice in artifact.proto. */
Plan *make_trial(const Fusion *f, Assembly *assembly, Batches batches);
/* These settle how each product is run, and then each other kernel, before the plan is made. */
void choose_products(Fusion *f, Assembly *assembly);
void choose_shares(const Fusion *f, Assembly *assembly);
