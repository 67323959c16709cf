/* Work without a loop: each thread takes a few neighbouring elements. */
#include <inttypes.h>

#include "daemon/compiler/schedule/schedule.h"

enum {
    THREADS = 256,
    ADDED_AT_ONCE = 4,
    LINE_BYTES = 128,
    CACHED_BYTES = 24 << 20, /* half of the second-level cache; the values want the rest */
};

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

/* A scatter that hits each row of a large table several times goes through all its values once for
 * each *panel* of columns, which then stays in the cache. */
typedef struct {
    int64_t width, whole; /* of a panel and of a row, in elements; 0 for no panels */
} Panels;

static Panels choose_panels(const Emitter *e) {
    const Node *table = e->group->members.at[0];
    if (table->op != OP_SCATTER || table->sizes.rank < 2)
        return (Panels){0};
    Dims inner = dims_range(&table->sizes, 1, table->sizes.rank);
    const Expr *row = dims_product(e->ir->algebra, &inner), *points = e->body->rows;
    int64_t bytes = dtype_info(table->dtype)->bytes, rows = expr_hint(table->sizes.at[0]);
    if (!expr_is_constant(row) || row->min < 1 || table->strides.at[0] != row ||
        !expr_is_multiple(points, row->min) || expr_hint(points) / row->min / 2 < rows)
        return (Panels){0};
    int64_t fitting = CACHED_BYTES / bytes / (rows > 0 ? rows : 1), unit = LINE_BYTES / bytes;
    for (int64_t width = fitting / unit * unit; fitting < row->min && width > 0; width -= unit)
        if (row->min % width == 0)
            return (Panels){width, row->min};
    return (Panels){0};
}

static void define_place(Emitter *e) {
    const Geometry *g = &e->geometry;
    Panels panels = choose_panels(e);
    const char *name = panels.width ? "turn" : "x";
    line(e, "const index %s = block * %d + index(threadIdx.x);", name, g->across);
    line(e, "if (%s >= index(%s)) return;", name, spell_integer(e, g->rows));
    if (!panels.width)
        return;
    int64_t width = panels.width / g->lanes, whole = panels.whole / g->lanes;
    line(e, "const index each = %s;", spell_index(e, expr_over(g->rows, whole / width)));
    line(e, "const index panel = quotient(turn, each), within = turn - panel * each;");
    line(e,
         "const index x = quotient<index>(within, %" PRId64 ") * %" PRId64
         " + rest<index>(within, %" PRId64 ") + panel * %" PRId64 ";",
         width, whole, width, width);
}

static const Expr *emit(Emitter *e) {
    const Geometry *g = &e->geometry;
    define_place(e);
    emit_work(e, &e->phases.at[0]->once, &(Access){0});
    return schedule_count_blocks(g->rows, g->across);
}

const Schedule SCHEDULE_POINTWISE = {accepts, plan, emit};
