/* How a kernel's domain is shared out among blocks and threads. */
#pragma once

#include "daemon/compiler/fuse/body.h"

enum { WARP = 32, MAX_LANES = 8 };

typedef enum {
    SCHEDULE_POINTWISE, /* a thread for each few elements */
    SCHEDULE_TILE,      /* the elements are seen as rows, and a block takes a rectangle of them */
    SCHEDULE_ROW,       /* neighbouring threads run along one row */
    SCHEDULE_COLUMN, /* neighbouring threads take neighbouring rows, which interleave in memory */
    SCHEDULE_SCAN,   /* a warp for each row */
} ScheduleKind;

typedef enum {
    TURNS_ALONG,    /* a thread's turns lie in one row */
    TURNS_ACROSS,   /* they lie in one column, with the other threads' in between */
    TURNS_ADJACENT, /* they lie in neighbouring rows, which the schedule's `rows` count as one */
} TurnOrder;

typedef struct {
    int turns; /* that each thread takes */
    TurnOrder order;
    int strip; /* so many neighbouring threads are in one row */
} Tile;

typedef struct {
    ScheduleKind kind;
    int lanes;         /* elements that a thread takes at once: along a row, or else across rows */
    int across, along; /* a block's threads: across rows and along one; both are powers of two */
    int chunks;        /* turns that a thread takes along a row kept on chip; 0 for a loop */
    int64_t band;      /* rows that a block takes in turns, if it sums their columns; else 0 */
    Tile tile;
    const Expr *rows, *steps; /* the domain, with `lanes` elements counted as one */
} Schedule;

Schedule schedule_choose(const Fusion *f, const Group *group, bool vectorize);
const char *schedule_name(ScheduleKind kind);
/* How many blocks there are along a row of a tiled kernel. */
const Expr *schedule_tiles_along(const Schedule *s);
const Expr *schedule_blocks(const Schedule *s);

/* For the files of this folder. */

/* The least power of two that reaches `wanted`, within bounds that are powers of two. */
int schedule_power_of_two(int64_t wanted, int least, int most);
/* Takes a pointwise schedule, and leaves it so unless tiles would be faster. */
void schedule_tile(Schedule *s, const Body *body);
