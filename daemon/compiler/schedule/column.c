/* Reductions whose rows interleave in memory, as a matrix's columns do. Neighbouring threads take
 * neighbouring rows, so that their accesses are neighbours too. */
#include "daemon/compiler/schedule/schedule.h"

enum {
    THREADS = 256,
    FEW_COLUMNS = 4096, /* so few need all the threads that they can give work to, and no lanes */
};

static bool accepts(const Group *group, int most_lanes) {
    (void)most_lanes;
    return group->anchor && group->anchor->op == OP_REDUCE && !reduces_rows(group->anchor);
}

static Geometry plan(const Group *group, int most_lanes) {
    const Body *body = group->body;
    const Target *target = body->f->ir->session->target;
    bool are_few = expr_hint(body->rows) <= FEW_COLUMNS;
    int lanes = are_few ? 1 : schedule_count_lanes(body, body->rows, most_lanes);
    Geometry g = geometry_with_lanes_across(body, lanes);

    int64_t steps = expr_hint(g.steps), rows = expr_hint(g.rows);
    int64_t wanted = (int64_t)target->processors * target->threads_per_processor / 2;
    int narrowest = schedule_power_of_two(rows, 1, 8); /* 8 threads' packs fill a 128-byte line */
    int most = schedule_power_of_two(steps / 4, 1, THREADS / narrowest);
    g.along = schedule_power_of_two(wanted / (rows > 0 ? rows : 1), 1, most);
    g.along = schedule_scale(g.along, -group->doublings, 1, most);
    int least = g.along < WARP ? WARP / g.along : 1;
    g.across = schedule_power_of_two(rows, least, THREADS / g.along);
    return g;
}

static const Expr *emit(Emitter *e) {
    const Expr *blocks = teams_take_rows(e, TEAMS_INTERLEAVED);
    teams_emit_phases(e, TEAMS_INTERLEAVED, (Access){0});
    return blocks;
}

const Schedule SCHEDULE_COLUMN = {accepts, plan, emit};
