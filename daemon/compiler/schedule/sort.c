/* A sort, which is alone in its kernel. A team takes a row, and each of its threads one key. */
#include "daemon/compiler/schedule/schedule.h"

enum { LEAST_THREADS = 128 };

static bool accepts(const Group *group, int most_lanes) {
    (void)most_lanes;
    return group->anchor && group->anchor->op == OP_SORT;
}

static Geometry plan(const Group *group, int most_lanes) {
    (void)most_lanes;
    Geometry g = geometry_with_lanes_along(group->body, 1);
    g.along = (int)g.steps->min;
    g.across = g.along < LEAST_THREADS ? LEAST_THREADS / g.along : 1;
    g.unrolled = 1;
    return g;
}

static const Expr *emit(Emitter *e) {
    const Phase *phase = e->phases.at[0];
    const Expr *blocks = teams_take_rows(e, TEAMS_ADJACENT);
    emit_work(e, &phase->once, &(Access){0});
    line(e, "const index r = t;");
    emit_work(e, &phase->walk, &(Access){.guard = "live"});
    return blocks;
}

const Schedule SCHEDULE_SORT = {accepts, plan, emit};
