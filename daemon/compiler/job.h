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

/* A pass can run in several subsystems. Their names can be skipped as the passes' can. */
typedef enum {
    NO_SUBSYSTEM = PASS_COUNT,
    SUBSYSTEM_PRE_GRAD,
    SUBSYSTEM_POST_GRAD,
    SUBSYSTEM_FUSION,
    TALLIES
} Subsystem;

typedef struct {
    uint32_t applications;
    const char *skipped_pass; /* of the first one that was left out; else NULL */
    int skipped_call;
} Tally;

typedef struct {
    Arena *arena;
    const Graph *graph;
    const Options *options;
    const Target *target;
    Algebra algebra;
    Subsystem subsystem;    /* the one that is running */
    Tally tallies[TALLIES]; /* by pass or subsystem */
} Job;

/* Of a pass or a subsystem; NULL for NO_SUBSYSTEM. */
const char *job_tally_name(int tally);
/* Counts an application that a pass is about to make, to what stems from the graph's call at that
 * position. False if the options skip it. */
bool job_applies(Job *job, Pass pass, int call);
/* Backward's inputs are numbered after forward's. */
bool job_input_is_aligned(const Job *job, int input);
/* A broken invariant: the request fails, and the daemon goes on. */
#define JOB_BUG(job, ...) arena_fail((job)->arena, ERROR_COMPILER, "internal error: " __VA_ARGS__)
