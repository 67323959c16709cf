/* One compile: what it was asked for, and the count of what each pass has done. */
#pragma once

#include "common/wire.h"
#include "daemon/compiler/algebra/expr.h"
#include "daemon/compiler/target.h"

/* Every optional thing that the compiler does, with what one application of it is. The IR must
 * stay right when any of them is skipped. */
#define PASSES(X)                                                                                  \
    X(LOWER, "lower")                   /* a call is compiled, not left to the client */           \
    X(FOLD, "fold")                     /* a node is replaced by a simpler one */                  \
    X(CSE, "cse")                       /* a node is replaced by its earlier twin */               \
    X(DEAD_CODE, "dead_code")           /* an unused node is dropped */                            \
    X(LEAN_ATTENTION, "lean_attention") /* attention loses a mask, or copies of heads */           \
    X(FLASH, "flash_attention")         /* attention becomes kernels that store no scores */       \
    X(PAD, "pad_products") /* a matrix product gets sizes that suit the tensor cores */            \
    X(SCALE_PRODUCTS, "scale_products") /* a factor moves from a product to its operand */         \
    X(CHUNK_LOSS, "chunk_loss")     /* logits and their gradients are made some rows at a time */  \
    X(SUM_PRODUCTS, "sum_products") /* products that are added up become one */                    \
    X(RECOMPUTE, "recompute")       /* backward may compute a node again, and not have it saved */ \
    X(THIN, "thin_products") /* a product of a few rows becomes a kernel, or two become one */     \
    X(FEW_QUERIES, "few_queries")   /* attention for a few queries becomes a kernel */             \
    X(SPLIT, "split_reductions")    /* a long reduction becomes two */                             \
    X(IN_PLACE, "in_place")         /* only the changed parts of an input are written */           \
    X(ELIDE_COPIES, "elide_copies") /* a copy is dropped because the data is in place */           \
    X(INLINE, "inline")             /* a node is computed by its readers, not stored */            \
    X(FUSE, "fuse")                 /* a stored node joins another's kernel */                     \
    X(EPILOGUES, "epilogues")       /* a product may take in the kernel that reads it */           \
    X(VECTORIZE, "vectorize")       /* a kernel's threads take several elements at once */         \
    X(HOPPER, "hopper")             /* a kernel uses bulk copies and warpgroups */                 \
    X(SHARE, "share_sources")       /* kernels that differ only in numbers get one source */       \
    X(BATCH, "batch_kernels")       /* a kernel shares the launch of an earlier one like it */     \
    X(OVERLAP, "overlap_launches")  /* a kernel may start before the one before it ends */         \
    X(DONATE, "donate_operands")    /* a kernel stores a result over an operand that dies */       \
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
    Symbol **symbols;       /* the graph's, within the options' bounds */
    Subsystem subsystem;    /* the one that is running */
    Tally tallies[TALLIES]; /* by pass or subsystem */
} Session;

/* Fails the arena if the options do not suit the graph. */
Session *session_new(Arena *arena, const Graph *graph, const Options *options);
/* Of a pass or a subsystem; NULL for NO_SUBSYSTEM. */
const char *session_tally_name(int tally);
/* Counts an application that a pass is about to make, to what stems from the graph's call at that
 * position. False if the options skip it. */
bool session_applies(Session *session, Pass pass, int call);
/* A broken invariant: the request fails, and the daemon goes on. */
#define COMPILER_BUG(session, ...)                                                                 \
    arena_fail((session)->arena, ERROR_COMPILER, "internal error: " __VA_ARGS__)
