/* From a group to CUDA. The source holds no name from the graph, and equal groups give equal text,
 * which is what lets layers and models share compiled kernels. It needs kernels/prelude.cuh. */
#pragma once

#include "daemon/compiler/schedule/schedule.h"

typedef struct {
    Node *node; /* a stored node; for a mutated input, the input or its write */
    bool written;
    bool packed; /* it must be aligned */
} KernelBuffer;

typedef struct {
    const char *name, *statements;
    int call;  /* the position of one that it stems from */
    bool wide; /* indices need 64 bits */
    const Expr *blocks;
    int threads;
    LIST(KernelBuffer *) buffers;
    LIST(const Expr *) integers; /* its parameters after the buffers */
    LIST(const Expr *) narrow;   /* it is right only while these are at most NARROW_LIMIT */
} Kernel;

/* NULL if the group stores nothing. Its statements are not CUDA until share_sources() has run. */
Kernel *emit_kernel(const Fusion *f, const Group *group);
/* Takes all of a plan's kernels; NULL among them is passed over. */
void share_sources(Program *p, Kernel **kernels, size_t count);
/* With a capacity, the kernel takes a table of that many sets of parameters; see Launch. */
const char *kernel_source(Arena *arena, const Kernel *kernel, int capacity);
