/* A scan, which is alone in its kernel. A warp takes a row, 32 elements at a time, and keeps the
 * result so far in `carry`. */
#include "daemon/compiler/schedule/schedule.h"

enum { THREADS = 128 };

static bool accepts(const Group *group, int most_lanes) {
    (void)most_lanes;
    return group->anchor && group->anchor->op == OP_SCAN;
}

static Geometry plan(const Group *group, int most_lanes) {
    (void)most_lanes;
    Geometry g = geometry_with_lanes_along(group->body, 1);
    g.along = WARP;
    g.across = THREADS / WARP;
    g.unrolled = 1;
    return g;
}

/* Threads past the row's end stay in the loop, because the whole warp must shuffle. */
static const Expr *emit(Emitter *e) {
    const Phase *phase = e->phases.at[0];
    const Scalar *scan = phase->walk.stores.at[0]->value;
    const Expr *blocks = teams_take_rows(e, TEAMS_ADJACENT);
    emit_work(e, &phase->once, &(Access){0});

    const char *steps = spell_index(e, e->geometry.steps);
    line(e, "%s carry = %s;", spell_type(scan->dtype),
         spell_number(e->ir->arena, scan->dtype, op_identity(scan->op, scan->dtype)));
    line(e, "for (index first = 0; first < %s; first += %d) {", steps, WARP);
    line(e, "const bool within = first + t < %s;", steps);
    line(e, "const index r = within ? first + t : first;");
    emit_work(e, &phase->walk, &(Access){.guard = "live && within"});
    line(e, "}");
    return blocks;
}

const Schedule SCHEDULE_SCAN = {accepts, plan, emit};
