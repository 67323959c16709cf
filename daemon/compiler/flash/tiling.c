/* The largest steps for which a block has registers and shared memory. */
#include "daemon/compiler/flash/flash.h"

enum {
    PANEL_BYTES = 128,
    SPARE_BYTES = 2048, /* for aligning, and for the barriers */
    GROUP_ROWS = 64,
    MOST_STAGES = 4,
};

static int round_up(int64_t n, int unit) {
    return (int)((n + unit - 1) / unit * unit);
}

static int row_bytes(const Node *x) {
    return round_up(x->sizes.at[3]->min * dtype_info(x->dtype)->bytes, PANEL_BYTES);
}

/* A thread holds half of a row of each result, and up to a row of scores. */
static int most_columns(FlashRole role, const Node *key, const Node *value, bool on_hopper) {
    int keys = round_up(key->sizes.at[3]->min, 64), values = round_up(value->sizes.at[3]->min, 64);
    bool is_roomy = role == FLASH_FORWARD      ? keys + values <= 256 && values <= 128
                    : role == FLASH_BY_QUERIES ? keys <= 64
                                               : false;
    return (is_roomy ? 2 : 1) * (on_hopper ? 64 : key->dtype == F32 ? 16 : 32);
}

Tiling flash_tiling(const Target *target, FlashRole role, const Node *key, const Node *value,
                    bool on_hopper) {
    int both = row_bytes(key) + row_bytes(value);
    Tiling t = {on_hopper ? 2 : 1, most_columns(role, key, value, on_hopper)};
    for (;;) {
        int residents = t.groups * GROUP_ROWS * (role == FLASH_FORWARD ? row_bytes(key) : both);
        int stage = t.columns * both + (role >= FLASH_BY_KEYS ? round_up(t.columns * 12, 1024) : 0);
        int fitting = (target->shared_bytes - SPARE_BYTES - residents) / stage;
        int most = on_hopper ? MOST_STAGES : role == FLASH_FORWARD ? 3 : 2;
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
