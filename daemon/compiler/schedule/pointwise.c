/* Work without a loop: each thread takes a few neighbouring elements. */
#include "daemon/compiler/schedule/schedule.h"

enum { THREADS = 256 };

static bool accepts(const Group *group, int most_lanes) {
    (void)most_lanes;
    return !group->anchor;
}

static Geometry plan(const Group *group, int most_lanes) {
    const Body *body = group->body;
    int lanes =
        scatters(group->members.at[0]) ? 1 : schedule_count_lanes(body, body->rows, most_lanes);
    Geometry g = geometry_with_lanes_across(body, lanes);
    g.across = THREADS;
    return g;
}

static const Expr *emit(Emitter *e) {
    const Geometry *g = &e->geometry;
    line(e, "const index x = block * %d + index(threadIdx.x);", g->across);
    line(e, "if (x >= index(%s)) return;", spell_integer(e, g->rows));
    emit_work(e, &e->phases.at[0]->once, &(Access){0});
    return schedule_count_blocks(g->rows, g->across);
}

const Schedule SCHEDULE_POINTWISE = {accepts, plan, emit};
