/* A kernel's CUDA. The source holds no name from the graph, and equal groups give equal text, which
 * is what lets layers and models share compiled kernels. It needs kernels/prelude.cuh. */
#pragma once

#include "daemon/compiler/fuse/fusion.h"

typedef struct {
    Node *node; /* a stored node; for a mutated input, the input or its write */
    bool written;
    bool packed; /* it must be aligned */
} KernelBuffer;

/* A tensor that bulk copies read, so many rows at a time. */
typedef struct {
    const Node *node;
    int rows;
} KernelMap;

typedef struct {
    const char *name, *statements;
    int call;  /* the position of one that it stems from */
    bool wide; /* indices need 64 bits */
    const Expr *blocks;
    int threads;
    int resident;           /* blocks that a processor must have registers for; 0 leaves it open */
    int shared_bytes;       /* besides those that it declares */
    const char *headers[2]; /* in kernels/, for its main loop; or NULL */
    bool overlaps;          /* it waits for earlier kernels itself */
    LIST(KernelBuffer *) buffers;
    LIST(const Expr *) integers; /* its parameters after the buffers */
    LIST(KernelMap *) maps;      /* and after those */
    LIST(const Expr *) narrow;   /* it is right only while these are at most NARROW_LIMIT */
} Kernel;

/* Takes all of a plan's kernels; NULL among them is passed over. */
void share_sources(Ir *ir, Kernel **kernels, size_t count);
/* With a capacity, the kernel takes a table of that many sets of parameters; see Launch. */
const char *kernel_source(Arena *arena, const Kernel *kernel, int capacity);
