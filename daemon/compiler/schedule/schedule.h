/* How a kernel's domain is shared out among blocks and threads. */
#pragma once

#include "daemon/compiler/fuse/body.h"

enum { WARP = 32, MAX_LANES = 8 };

typedef enum {
    SCHEDULE_POINTWISE, /* a thread for each few elements */
    SCHEDULE_ROW,       /* neighbouring threads run along one row */
    SCHEDULE_COLUMN, /* neighbouring threads take neighbouring rows, which interleave in memory */
    SCHEDULE_SCAN,   /* a warp for each row */
} ScheduleKind;

typedef struct {
    ScheduleKind kind;
    int lanes;         /* elements that a thread takes at once: along a row, or else across rows */
    int across, along; /* a block's threads: across rows and along one; both are powers of two */
    int chunks;        /* turns that a thread takes along a row kept on chip; 0 for a loop */
    const Expr *rows, *steps; /* the domain, with `lanes` elements counted as one */
} Schedule;

Schedule schedule_choose(const Fusion *f, const Group *group, bool vectorize);
const char *schedule_name(ScheduleKind kind);
