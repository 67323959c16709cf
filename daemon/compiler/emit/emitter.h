/* What a schedule writes its kernel with. The schedule writes the loops, and defines the variables
 * of its Geometry. The emitter writes what goes inside: the body's scalars, loads and stores.
 *
 * It cuts the body into phases, each of which needs the reductions of the one before. A phase has
 * two segments: work that is done once for a row, and then a walk along the row. */
#pragma once

#include "daemon/compiler/emit/emit.h"
#include "daemon/compiler/fuse/body.h"

/* How a schedule shares out a body's domain among the threads of a block. */
typedef struct {
    int lanes;         /* elements that a thread takes at once */
    int across, along; /* a block's threads: across rows and along one; both are powers of two */
    const Expr *rows, *steps; /* the domain, with `lanes` elements counted as one */
    /* Variables, by their names in CUDA: one of the rows, one of the steps, a lane, and a turn of
     * the walk. Each is 0 if no index needs it. The emitter defines `l`, and the schedule the
     * others. */
    const Expr *x, *r, *l, *c;
    const Expr *row, *step; /* the body's point, in those variables */
    int chunks;      /* turns of a walk whose values stay in registers for later phases; else 0 */
    int unrolled;    /* copies of a walk's work; 0 for as many as keep its loads in flight */
    bool walks_rows; /* each turn takes another of the body's rows, so all stores are in the walk */
    const void *details; /* whatever else the schedule's plan has to tell its emit */
} Geometry;

typedef struct Segment Segment;
struct Segment {
    Segment *before; /* of a walk: the segment that computes what its turns share */
    LIST(Scalar *) scalars;
    LIST(Scalar *) reductions; /* a walk leaves each thread its own part of these */
    LIST(Member *) stores;
};

typedef struct {
    Segment once, walk;
} Phase;

typedef struct {
    const Segment *segment; /* the last that computes it */
    bool kept;              /* a later segment uses it */
    bool is_staged;         /* a load that has a copy in shared memory */
    int number;             /* in its name; 0 until it has one */
    const char *held;       /* of a load that a Reader has fetched: where it is */
    int lane;               /* and which element of that, or -1 for the only one */
} Placement;

typedef struct {
    const Atom *atom;
    const char *name;
} Variable;

/* A kernel's statements so far. */
typedef struct {
    Text text;
    int depth, names;
    LIST(Variable *) variables; /* besides the geometry's */
} Listing;

typedef struct {
    Ir *ir;
    const Group *group;
    Geometry geometry;
    Body *body; /* the group's, at the geometry's point */
    LIST(Phase *) phases;
    Placement *placements; /* by scalar id */
    Kernel *kernel;
    Listing *listing;              /* an emitter of a part of the kernel has the same two */
    bool rolls_walks, rolls_lanes; /* those loops are too heavy to unroll */
    bool in_lanes; /* the numbers in an index there must stay constants, for unrolling to pay */
} Emitter;

/* A schedule's say in how a segment reaches memory. Any of these may be NULL. */
typedef struct {
    const char *guard; /* a condition in CUDA, without which the thread stores nothing */
    void (*before_walk)(Emitter *e, const Segment *walk);
    /* Follows the load of a pack, which begins at element `first` of `buffer`. */
    void (*after_load)(Emitter *e, const Scalar *load, const char *buffer, const Expr *first);
    /* Stands for the store of a member that is a term. */
    void (*add_term)(Emitter *e, const Member *member, const char *value);
    /* Its packs are not loaded: `after_loads` defines them. */
    const Node *given;
    void (*after_loads)(Emitter *e, const Node *given);
} Access;

/* kernel.c */

/* Plans the phases and the unrolling, and writes nothing yet. The group of a matrix op has none. */
Emitter *emitter_new(const Group *group, Geometry geometry);
/* These write into the other's kernel: another group; the same, at the points for which the caller
 * has made its body; or some of a body's scalars. */
Emitter *emitter_for_group(const Emitter *whole, const Group *group, Geometry geometry);
Emitter *emitter_for_points(const Emitter *whole, const Group *group, Geometry geometry,
                            Body *body);
Emitter *emitter_for_body(const Emitter *whole, Body *body);
/* Names a variable, which the schedule is to define. Returns it. */
const Expr *emitter_name(Emitter *e, const char *name, const Expr *variable);
Kernel *emitter_finish(Emitter *e, const char *schedule, const Expr *blocks);

/* work.c */

/* Adds a line of CUDA, indented by the braces so far. */
PRINTF_LIKE(2, 3) void emit_line(Emitter *e, const char *format, ...);
#define line emit_line
/* Where the kernel overlaps others: before the wait it may read only inputs, and write nothing. */
void emit_start(Emitter *e);
void emit_wait(Emitter *e);
void emit_definition(Emitter *e, const Scalar *scalar);
void emit_store(Emitter *e, const Member *member, const Access *access);
/* Declares the arrays that outlive the segment, and starts its reductions. It precedes the loop. */
void emit_declarations(Emitter *e, const Segment *segment);
/* These stand around the loop over the turns `c`. They read and write each transposed tensor in
 * packs that run across the turns, one for each lane. */
void emit_start_of_squares(Emitter *e, const Segment *walk);
void emit_end_of_squares(Emitter *e, const Segment *walk);
/* The segment's loads, scalars and stores, for one value of the variables. */
void emit_work(Emitter *e, const Segment *segment, const Access *access);
size_t emitter_member_number(const Emitter *e, const Member *member);

/* segments.c, unroll.c */

void emitter_plan_phases(Emitter *e);
void emitter_plan_unrolling(Emitter *e);
/* How many copies of its work a walk has. */
int emitter_count_unrolled(const Emitter *e, const Segment *walk);
/* What goes before a loop whose turns are known. */
const char *emitter_unrolling(bool is_rolled);

/* packs.c */

/* The address of lane 0, if the lanes make one aligned access; else NULL. */
const Expr *emitter_pack_address(const Emitter *e, const Node *node, const Expr *address,
                                 const Scalar *mask);
/* An aligned access that holds what each lane loads, in any order. */
typedef struct {
    const Expr *first; /* NULL if there is none */
    int count;
} Span;

Span emitter_find_span(const Emitter *e, const Scalar *load);
/* As emitter_pack_address(), of a member's store. */
const Expr *emitter_store_address(const Emitter *e, const Member *member);
/* The address of turn 0, if each lane's adjacent turns make one aligned access; else NULL. */
const Expr *emitter_turns_address(const Emitter *e, const Scalar *load);
const Expr *emitter_turns_store_address(const Emitter *e, const Member *member);
bool emitter_is_aligned(const Emitter *e, const Node *node);
bool emitter_has_packs(const Emitter *e);

/* Until share_sources(), an index's number or a float's bits stand in decimal between two marks. */
#define INDEX_MARK "\1"
#define FLOAT_MARK "\2"
#define END_MARK "\3"

/* spell.c: each returns a piece of CUDA. */

const char *spell_type(DType dtype);        /* in registers */
const char *spell_stored_type(DType dtype); /* in memory */
const char *spell_number(Arena *arena, DType dtype, Number number);
const char *spell_combiner(Op op);
const char *spell_index(Emitter *e, const Expr *index);
const char *spell_buffer(Emitter *e, Node *node, bool written, bool packed);
const char *spell_tensor_map(Emitter *e, Node *node, int rows);
/* A parameter, so that kernels which differ only in such numbers have one source. */
const char *spell_integer(Emitter *e, const Expr *integer);
const char *spell_scalar_type(const Scalar *scalar);
const char *spell_name(Emitter *e, const Scalar *scalar);
/* The subscripts of a scalar that outlives its segment: its extents, or those of its current
 * element.
 */
const char *spell_subscripts(const Emitter *e, const Scalar *scalar, bool extents);
const char *spell_use(Emitter *e, const Scalar *scalar);
/* For put(), which itself rounds to an 8-bit float. It follows the value's definition. */
const char *spell_for_storing(Emitter *e, const Scalar *value);
/* A quicker form of its op, as in ir/ops.h, if there is one and the body may use it; else NULL. */
const char *spell_roughly(const Emitter *e, const Scalar *scalar);
const char *spell_definition(Emitter *e, const Scalar *scalar);

/* exact.c */

/* The greatest magnitude of a scalar that is known to be an integer; else INT64_MAX. */
int64_t scalar_integer_bound(const Scalar *scalar);
/* Whether rounding it to the narrow float would change nothing. */
bool scalar_is_exact_in(const Scalar *scalar, DType dtype);
