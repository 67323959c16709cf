/* Reductions along rows that are contiguous in memory. A team of neighbouring threads takes a row,
 * and keeps it in registers between phases if it has room. */
#include "daemon/compiler/schedule/band.h"
#include "daemon/compiler/schedule/schedule.h"
#include "daemon/compiler/schedule/stage.h"

enum {
    THREADS = 128,
    MAX_CHUNKS = 16,           /* bounds the unrolling, and so NVRTC's time */
    EASY_ELEMENTS = 16,        /* per thread, at which enough threads stay resident */
    REGISTERS_PER_ELEMENT = 2, /* one holds it; as many again are left for the work */
};

static bool accepts(const Group *group, int most_lanes) {
    (void)most_lanes;
    return group->anchor && group->anchor->op == OP_REDUCE && reduces_rows(group->anchor);
}

static int64_t ceil_div(int64_t a, int64_t b) {
    return a / b + (a % b > 0);
}

/* How many chunks of a row one thread can keep in registers. */
static int count_room(const Target *target, int lanes) {
    int registers = target->registers_per_block / target->threads_per_block;
    int room = registers / REGISTERS_PER_ELEMENT / lanes;
    return room < MAX_CHUNKS ? room : MAX_CHUNKS;
}

/* One warp needs no barrier, so it gets a row if it has room for it. Few rows get larger teams, to
 * fill the GPU. */
static int size_team(const Target *target, const Geometry *g, int room) {
    int64_t steps = expr_hint(g->steps), rows = expr_hint(g->rows);
    int64_t resident = (int64_t)target->processors * target->threads_per_processor;
    int most = target->threads_per_block, easy = EASY_ELEMENTS / g->lanes;
    int along = steps <= (int64_t)WARP * room
                    ? schedule_power_of_two(steps, 1, WARP)
                    : schedule_power_of_two(ceil_div(steps, easy), WARP, most);
    while (along < steps && along < most && rows < resident / 4 / along)
        along *= 2;
    return along;
}

static Geometry plan(const Group *group, int most_lanes) {
    const Body *body = group->body;
    const Target *target = body->f->ir->session->target;
    int lanes = schedule_count_lanes(body, body->length, most_lanes);
    int room = count_room(target, lanes);
    Geometry g = geometry_with_lanes_along(body, lanes);
    g.along = size_team(target, &g, room);
    if (band_rows(body))
        g.along = g.along < WARP ? WARP : g.along;
    else
        g.along =
            schedule_scale(g.along, -group->doublings, 1,
                           schedule_power_of_two(expr_hint(g.steps), 1, target->threads_per_block));
    g.across = g.along < THREADS ? THREADS / g.along : 1;
    int64_t steps = expr_hint(g.steps), chunks = ceil_div(steps, g.along);
    if (expr_is_constant(g.steps) && chunks <= room && steps * lanes <= LONGEST_ON_CHIP)
        g.unrolled = g.chunks = (int)chunks;
    return g;
}

static const Expr *emit(Emitter *e) {
    if (band_rows(e->body))
        return band_emit(e);
    stage_plan(e);
    const Expr *blocks = teams_take_rows(e, TEAMS_ADJACENT);
    teams_emit_phases(e, TEAMS_ADJACENT, (Access){.before_walk = stage_before_walk});
    return blocks;
}

const Schedule SCHEDULE_ROW = {accepts, plan, emit, band_adopt};
