/* What the files of the emitter share.
 *
 * A kernel is a list of stages, two for each phase of its body: work that is done once for a row,
 * then a walk along the row, which ends by combining that phase's reductions across the threads. A
 * pointwise kernel is just the first. A tiled one has both: what its turns share, and the turns.
 * Within a stage, what all lanes share comes first, with the 16-byte loads; then one unrolled loop
 * over the lanes; then the 16-byte stores. */
#pragma once

#include "daemon/compiler/emit/emit.h"

typedef struct {
    bool walks;
    LIST(Scalar *) scalars;
    LIST(Scalar *) reductions;
    LIST(Member *) stores;
} Stage;

typedef struct {
    const Stage *stage; /* the last that computes it */
    bool kept;          /* a later stage uses it */
    int number;         /* in its name; 0 until it has one */
} Placement;

typedef struct {
    Program *p;
    const Group *group;
    Schedule schedule;
    Body *body;
    const Expr *row, *step, *lane, *turn; /* the variables x, r, l and, for adjacent turns, c */
    Stage *stages;
    int stage_count;
    Placement *placements; /* by scalar id */
    Kernel *kernel;
    Text text;
    int depth, names;
    bool in_lanes; /* the numbers in an index there must stay constants, for unrolling to pay */
} Emitter;

/* frame.c */
/* Adds a line of CUDA, indented by the braces so far. */
PRINTF_LIKE(2, 3) void emitter_line(Emitter *e, const char *format, ...);
#define line emitter_line
void emitter_open_frame(Emitter *e);
/* The walk of a tiled kernel. */
void emitter_open_turns(Emitter *e);
void emitter_close_frame(Emitter *e);

/* stages.c */
void emitter_plan_stages(Emitter *e);
/* The address of lane 0, if the lanes make one aligned access; else NULL. */
const Expr *emitter_pack_address(const Emitter *e, const Node *node, const Expr *address,
                                 const Scalar *mask);

/* The address of turn 0, if each lane's adjacent turns make one aligned access; else NULL. */
const Expr *emitter_turns_address(const Emitter *e, const Scalar *load);

/* share.c: stands for an index's number (I64) or a float's bits (F32) until share_sources(). */
const char *literal_mark(Arena *arena, DType dtype, uint64_t bits);

/* spell.c: each returns a piece of CUDA. */
const char *spell_type(DType dtype);        /* in registers */
const char *spell_stored_type(DType dtype); /* in memory */
const char *spell_number(Arena *arena, DType dtype, Number number);
const char *spell_combiner(Op op);
const char *spell_index(Emitter *e, const Expr *index);
const char *spell_buffer(Emitter *e, Node *node, bool written, bool packed);
/* A parameter, so that kernels which differ only in such numbers have one source. */
const char *spell_integer(Emitter *e, const Expr *integer);
const char *spell_scalar_type(const Scalar *scalar);
const char *spell_name(Emitter *e, const Scalar *scalar);
/* The subscripts of a scalar that outlives its stage: its extents, or those of its current element.
 */
const char *spell_subscripts(const Emitter *e, const Scalar *scalar, bool extents);
const char *spell_use(Emitter *e, const Scalar *scalar);
const char *spell_definition(Emitter *e, const Scalar *scalar);
