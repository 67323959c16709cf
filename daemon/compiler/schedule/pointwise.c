/* Work without a loop: each thread takes a few neighbouring elements. */
#include "daemon/compiler/schedule/schedule.h"

enum { THREADS = 256, ADDED_AT_ONCE = 4 };

static bool accepts(const Group *group, int most_lanes) {
    (void)most_lanes;
    return !group->anchor;
}

/* From sm_90 on, one atomic instruction adds to four neighbouring floats. */
static int count_scattered_lanes(const Body *body, const Node *node, int most_lanes) {
    bool has_packs = node->with.combiner == OP_ADD && node->dtype == F32 &&
                     body->f->ir->session->target->capability >= 90;
    bool fits = most_lanes >= ADDED_AT_ONCE && expr_is_multiple(body->rows, ADDED_AT_ONCE);
    return has_packs && fits ? ADDED_AT_ONCE : 1;
}

static Geometry plan(const Group *group, int most_lanes) {
    const Body *body = group->body;
    const Node *first = group->members.at[0];
    int lanes = scatters(first) ? count_scattered_lanes(body, first, most_lanes)
                                : schedule_count_lanes(body, body->rows, most_lanes);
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
