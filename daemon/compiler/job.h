/* One compile: what it was asked for, and the count of what each pass has done. */
#pragma once

#include "common/wire.h"
#include "daemon/compiler/algebra/expr.h"
#include "daemon/compiler/target.h"

/* Every optional thing that the compiler does, with what one application of it is. A program must
 * stay right when any of them is skipped. */
#define PASSES(X)                                                                                  \
    X(LOWER, "lower")               /* a call is compiled, not left to the client */               \
    X(FOLD, "fold")                 /* a node is replaced by a simpler one */                      \
    X(CSE, "cse")                   /* a node is replaced by its earlier twin */                   \
    X(DEAD_CODE, "dead_code")       /* an unused node is dropped */                                \
    X(PAD, "pad_products")          /* a matrix product gets sizes that suit the tensor cores */   \
    X(RECOMPUTE, "recompute")       /* backward may compute a node again, and not have it saved */ \
    X(SPLIT, "split_reductions")    /* a long reduction becomes two */                             \
    X(ELIDE_COPIES, "elide_copies") /* a copy is dropped because the data is in place */           \
    X(INLINE, "inline")             /* a node is computed by its readers, not stored */            \
    X(FUSE, "fuse")                 /* a stored node joins another's kernel */                     \
    X(VECTORIZE, "vectorize")       /* a kernel's threads take several elements at once */         \
    X(SHARE, "share_sources")       /* kernels that differ only in numbers get one source */       \
    X(BATCH, "batch_kernels")       /* a kernel shares the launch of an earlier one like it */     \
    X(REUSE, "reuse_buffers")       /* a buffer takes over a dead one's memory */

#define X(id, name) PASS_##id,
typedef enum { PASSES(X) PASS_COUNT } Pass;
#undef X

typedef struct {
    Arena *arena;
    const Graph *graph;
    const Options *options;
    const Target *target;
    Algebra algebra;
    uint32_t applications[PASS_COUNT];
} Job;

const char *job_pass_name(Pass pass);
/* Counts an application that a pass is about to make. False if the options skip it. */
bool job_applies(Job *job, Pass pass);
/* Backward's inputs are numbered after forward's. */
bool job_input_is_aligned(const Job *job, int input);
/* A broken invariant: the request fails, and the daemon goes on. */
#define JOB_BUG(job, ...) arena_fail((job)->arena, ERROR_COMPILER, "internal error: " __VA_ARGS__)
