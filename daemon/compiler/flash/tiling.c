/* The largest steps for which a block has registers and shared memory. */
#include "daemon/compiler/flash/flash.h"

enum {
    PANEL_BYTES = 128,
    SPARE_BYTES = 2048,    /* for aligning, and for the barriers */
    STATISTICS_BYTES = 12, /* of one query */
    MOST_STAGES = 4,
};

static int round_up(int64_t n, int unit) {
    return (int)((n + unit - 1) / unit * unit);
}

static int row_bytes(const Node *x) {
    return round_up(x->sizes.at[3]->min * dtype_info(x->dtype)->bytes, PANEL_BYTES);
}

/* A thread holds half of a row of each result, and up to a row of scores. */
static int most_columns(TilingNeeds n) {
    int keys = round_up(n.key->sizes.at[3]->min, 64),
        values = round_up(n.value->sizes.at[3]->min, 64);
    int largest = keys > values ? keys : values, spare = n.is_plain && n.on_hopper ? 64 : 0;
    bool has_room = n.role == FLASH_FORWARD      ? keys + values <= 256 && values <= 128
                    : n.role == FLASH_BY_QUERIES ? keys <= 64 || largest <= 64 + spare
                                                 : n.role == FLASH_BY_KEYS && largest <= spare;
    return (has_room && !n.is_heavy ? 2 : 1) * (n.on_hopper ? 64 : n.key->dtype == F32 ? 16 : 32);
}

Tiling flash_tiling(const Target *target, TilingNeeds n) {
    bool is_forward = n.role == FLASH_FORWARD;
    int both = row_bytes(n.key) + row_bytes(n.value),
        most = n.on_hopper ? MOST_STAGES : 2 + is_forward;
    Tiling t = {n.on_hopper ? 2 : 1, most_columns(n)};
    for (;;) {
        int residents = t.groups * FLASH_GROUP_ROWS * (is_forward ? row_bytes(n.key) : both);
        int statistics =
            n.role >= FLASH_BY_KEYS ? round_up((int64_t)t.columns * STATISTICS_BYTES, 1024) : 0;
        int stage = t.columns * both + statistics;
        int fitting = (target->shared_bytes - SPARE_BYTES - residents) / stage;
        t.stages = fitting < most ? fitting : most;
        t.shared_bytes = SPARE_BYTES + residents + t.stages * stage;
        if (t.stages >= 2)
            return t;
        if (t.groups > 1)
            t.groups = 1;
        else if ((t.columns /= 2) < 16)
            return (Tiling){0};
    }
}
