/* A schedule is one way to run a group on the GPU. Each has a file, and a row in the table here. */
#pragma once

#include "daemon/compiler/emit/emitter.h"

enum { WARP = 32 };

/* `most_lanes` bounds the elements that a thread takes at once. */
typedef struct {
    bool (*accepts)(const Group *group, int most_lanes);
    /* It may be asked again with one lane, so it changes nothing. */
    Geometry (*plan)(const Group *group, int most_lanes);
    /* Writes all of the kernel's statements. Returns how many blocks to launch. */
    const Expr *(*emit)(Emitter *e);
    Adoption *adopt; /* NULL for most */
} Schedule;

/* The first that accepts a group gets it. The word begins the names of its kernels. */
#define SCHEDULES(X)                                                                               \
    X(SCHEDULE_GEMM, "gemm") /* a block takes tiles of a matrix product, one after another */      \
    X(SCHEDULE_PRODUCT, "product")     /* a block takes 16 columns of a thin product */            \
    X(SCHEDULE_ATTENTION, "attention") /* a block takes the few queries that share their keys */   \
    X(SCHEDULE_FLASH, "flash") /* a block takes rows of attention's scores, until none is left */  \
    X(SCHEDULE_TILE, "tile")   /* a block takes a rectangle of the elements */                     \
    X(SCHEDULE_POINTWISE, "pointwise") /* a thread for each few elements */                        \
    X(SCHEDULE_SCAN, "scan")           /* a warp for each row */                                   \
    X(SCHEDULE_SORT, "sort")           /* a thread for each key of a row */                        \
    X(SCHEDULE_ROW, "row")             /* neighbouring threads run along one row */                \
    X(SCHEDULE_COLUMN, "column")       /* neighbouring threads take neighbouring rows */

#define X(schedule, name) extern const Schedule schedule;
SCHEDULES(X)
#undef X

/* geometry.c: for planning. */

/* The least power of two that reaches `wanted`, within bounds that are powers of two. */
int schedule_power_of_two(int64_t wanted, int least, int most);
/* The count, doubled or halved so many times, unless it would leave that range. */
int schedule_scale(int count, int doublings, int least, int most);
/* As many elements as make 16 bytes of the narrowest large tensor, and divide the extent. */
int schedule_count_lanes(const Body *body, const Expr *extent, int most_lanes);
/* How many blocks cover the extent, if each takes so much of it. */
const Expr *schedule_count_blocks(const Expr *extent, int64_t each);
/* These give blocks of one thread. Its lanes are neighbours in one row, or neighbouring rows. */
Geometry geometry_with_lanes_along(const Body *body, int lanes);
Geometry geometry_with_lanes_across(const Body *body, int lanes);

/* shape.c: for a main loop that is a template. */

typedef struct {
    const char *name;
    int64_t value;
} ShapeConstant;

/* A struct called Shape, which has the dtype as T. */
void schedule_define_shape(Emitter *e, DType dtype, const ShapeConstant *constants, size_t count);

/* teams.c: for emitting. A *team* is the `along` threads that share a row. */

typedef enum {
    TEAMS_ADJACENT,    /* a team's threads are neighbours */
    TEAMS_INTERLEAVED, /* they lie `across` apart */
} TeamOrder;

/* Gives each team one row. Defines `x`; `t`, the thread's number in its team; and `live`, which is
 * false past the last row. Returns the number of blocks. */
const Expr *teams_take_rows(Emitter *e, TeamOrder order);
/* Every phase of row `x`, with its walk and its reductions. It needs `t` and `live`, and sets the
 * guard of `access` itself. */
void teams_emit_phases(Emitter *e, TeamOrder order, Access access);
