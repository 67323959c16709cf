/* The loops of the schedules in which a team of threads shares a row. Rows past the end are
 * computed, so that every thread meets the barriers, but never stored. */
#include "daemon/compiler/schedule/schedule.h"

const Expr *teams_take_rows(Emitter *e, TeamOrder order) {
    const Geometry *g = &e->geometry;
    const char *rows = spell_index(e, g->rows);
    bool interleaved = order == TEAMS_INTERLEAVED;
    int inner = interleaved ? g->across : g->along;
    line(e, "const index t = threadIdx.x %c %d;", interleaved ? '/' : '%', inner);
    line(e, "const index mine = block * %d + index(threadIdx.x %c %d);", g->across,
         interleaved ? '%' : '/', inner);
    if (expr_is_multiple(g->rows, g->across))
        line(e, "const bool live = true;");
    else
        line(e, "const bool live = mine < %s;", rows);
    line(e, "const index x = live ? mine : 0;");
    return schedule_count_blocks(g->rows, g->across);
}

static void open_walk(Emitter *e, const Segment *walk) {
    const Geometry *g = &e->geometry;
    const char *steps = spell_index(e, g->steps);
    if (!g->chunks) {
        line(e, "UNROLLED_BY(%d) for (index r = t; r < %s; r += %d) {",
             emitter_count_unrolled(e, walk), steps, g->along);
        return;
    }
    line(e, "%s for (int c = 0; c < %d; c++) {", emitter_unrolling(e->rolls_walks), g->chunks);
    line(e, "const index r = c * %d + t;", g->along);
    if (!expr_is_multiple(g->steps, g->along))
        line(e, "if (c == %d && r >= %s) break;", g->chunks - 1, steps);
}

/* Afterwards each of the team's threads has the whole result. */
static void combine(Emitter *e, const Scalar *total, TeamOrder order) {
    const Geometry *g = &e->geometry;
    bool by_lane = total->uses & USES_LANE;
    line(e, "reduce_threads<%s, %d, %d, %d, %d>(%s%s);", spell_combiner(total->op),
         order == TEAMS_INTERLEAVED ? g->across : 1, g->along, g->across * g->along,
         by_lane ? g->lanes : 1, by_lane ? "" : "&", spell_name(e, total));
}

void teams_emit_phases(Emitter *e, TeamOrder order, Access access) {
    EACH (phase, e->phases) {
        access.guard = "live && t == 0"; /* what the whole team knows, its first thread stores */
        emit_declarations(e, &phase->once);
        emit_work(e, &phase->once, &access);

        const Segment *walk = &phase->walk;
        if (!walk->reductions.count && !walk->stores.count)
            continue;
        access.guard = "live";
        if (access.before_walk)
            access.before_walk(e, walk);
        emit_declarations(e, walk);
        open_walk(e, walk);
        emit_work(e, walk, &access);
        line(e, "}");
        EACH (total, walk->reductions)
            combine(e, total, order);
    }
}
