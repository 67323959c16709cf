/* Which of a kernel's loops are unrolled. That keeps its loads in flight and its rows in registers,
 * and copies its work for NVRTC to compile. Heavy work hides memory's delay anyway, so there the
 * walks stay loops, and if need be the lanes too. No result depends on it. */
#include "daemon/compiler/emit/emitter.h"
#include "daemon/compiler/fuse/weight.h"

static int count_lanes(const Emitter *e, const Scalar *scalar) {
    return scalar->uses & USES_LANE ? e->geometry.lanes : 1;
}

/* A loop gets enough turns for about 64 bytes of loads in flight for each thread. */
int emitter_count_unrolled(const Emitter *e, const Segment *walk) {
    if (e->rolls_walks)
        return 1;
    if (e->geometry.unrolled)
        return e->geometry.unrolled;
    int bytes = 0;
    EACH (scalar, walk->scalars)
        if (scalar->kind == SCALAR_LOAD)
            bytes += dtype_info(scalar->dtype)->bytes * count_lanes(e, scalar);
    return bytes <= 4 ? 16 : bytes <= 16 ? 4 : bytes <= 48 ? 2 : 1;
}

static int64_t segment_weight(const Emitter *e, const Segment *segment) {
    int64_t weight = 0;
    EACH (scalar, segment->scalars)
        weight += (int64_t)count_lanes(e, scalar) * scalar_weight(scalar);
    return weight;
}

static int64_t unrolled_weight(const Emitter *e) {
    int64_t weight = 0;
    EACH (phase, e->phases)
        weight += segment_weight(e, &phase->once) +
                  emitter_count_unrolled(e, &phase->walk) * segment_weight(e, &phase->walk);
    return weight;
}

void emitter_plan_unrolling(Emitter *e) {
    e->rolls_walks = unrolled_weight(e) > MAX_UNROLLED_WEIGHT;
    e->rolls_lanes = e->rolls_walks && unrolled_weight(e) > MAX_UNROLLED_WEIGHT;
}

const char *emitter_unrolling(bool is_rolled) {
    return is_rolled ? "UNROLLED_BY(1)" : "UNROLLED";
}
