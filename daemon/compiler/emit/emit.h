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
    const char *name, *source;
    const Expr *blocks;
    int threads;
    LIST(KernelBuffer *) buffers;
    LIST(const Atom *) symbols;
    LIST(const Expr *) narrow; /* it is right only while these are at most NARROW_LIMIT */
} Kernel;

/* NULL if the group stores nothing. */
Kernel *emit_kernel(const Fusion *f, const Group *group);
