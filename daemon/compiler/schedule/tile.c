/* Tiles, for pointwise work that a flat index serves badly. The elements are seen as rows, a block
 * takes a rectangle of them, and each thread takes several turns in it. The numbers were tuned on
 * an H200. */
#include "daemon/compiler/schedule/schedule.h"

enum {
    THREADS = 256,
    FLAT_THREADS = 128,
    LEAST_ELEMENTS = 1 << 20, /* with fewer, the launch is most of the time */
    BYTES_IN_FLIGHT = 32,     /* for each thread, to keep memory busy */
    MAX_TURNS = 8,
    LONG_ROW = 2048,
};

typedef enum {
    TURNS_ALONG,    /* a thread's turns lie in one row */
    TURNS_ACROSS,   /* they lie in one column, with the other threads' in between */
    TURNS_ADJACENT, /* they lie in neighbouring rows, which the geometry's `rows` count as one */
} TurnOrder;

typedef struct {
    int turns; /* that each thread takes; 0 if tiles would be no faster */
    TurnOrder order;
    int strip; /* so many neighbouring threads are in one row */
    int along; /* threads along a row, if the domain is large both ways */
    int lanes;
    const Expr *length; /* of a row; NULL if all the elements are one */
} Tile;

/* Choosing a tile */

/* What the loads show of rows among the elements. Each is a row's length, or NULL. */
typedef struct {
    const Expr *transposed;             /* a large tensor runs across these rows */
    const Expr *repeated;               /* small tensors are read again for each of these */
    const Expr *divided;                /* some index is the number of such a row */
    int streamed_bytes, repeated_bytes; /* for each element */
} Survey;

static Survey survey(const Body *body) {
    Survey found = {body_find_transposed(body)};
    Table seen = {0};
    const Ir *ir = body->f->ir;
    EACH (scalar, body->scalars) {
        const Expr *length = body_divisor_in(body, scalar->atom, ATOM_DIV);
        found.divided = found.divided ? found.divided : length;
        if (scalar->kind != SCALAR_LOAD)
            continue;
        int bytes = dtype_info(scalar->dtype)->bytes;
        void **is_seen = table_slot(ir->arena, &seen, &scalar->source, sizeof(Node *));
        if (expr_hint(ir_numel(ir, scalar->source)) >= expr_hint(body->rows) / 4) {
            found.streamed_bytes += *is_seen ? 0 : bytes;
        } else if ((length = body_divisor_in(body, expr_atom(scalar->index), ATOM_MOD))) {
            found.repeated = length;
            found.repeated_bytes += bytes;
        }
        *is_seen = scalar;
    }
    return found;
}

static bool divides(const Body *body, const Expr *length, int64_t shortest) {
    return length && length->min > 0 && expr_hint(length) >= shortest &&
           expr_mul(expr_div(body->rows, length), length) == body->rows;
}

/* A thread takes a square, so its accesses are wide in both directions. Failing that, a warp's
 * narrow ones still fill most of each sector. */
static Tile transposing_tile(const Body *body, const Expr *length, int lanes) {
    while (!expr_is_multiple(length, lanes))
        lanes /= 2;
    if (lanes > 1 && expr_is_multiple(expr_div(body->rows, length), lanes))
        return (Tile){lanes, TURNS_ADJACENT, .strip = 4, .along = 16, lanes, length};
    return (Tile){4, TURNS_ACROSS, .strip = 8, .along = 16, lanes, length};
}

/* A thread stays in one column, so it loads the small tensors once for all its turns. */
static Tile repeating_tile(const Expr *length, int lanes) {
    int along = 8;
    while (along < THREADS && expr_is_multiple(length, (int64_t)lanes * along * 2))
        along *= 2;
    return (Tile){4, TURNS_ACROSS, .strip = along, along, lanes, length};
}

static int count_turns(const Survey *found, int lanes) {
    int bytes = found->streamed_bytes * lanes;
    return bytes ? schedule_power_of_two(BYTES_IN_FLIGHT / bytes, 1, MAX_TURNS) : 1;
}

/* Threads past a tile's edge repeat the work of others, which a kernel that changes its inputs must
 * not do. */
static bool changes_memory(const Body *body) {
    EACH (member, body->members)
        if (member->node->op == OP_WRITE || member->node->op == OP_SCATTER)
            return true;
    return false;
}

static Tile choose_tile(const Group *group, int most_lanes) {
    const Body *body = group->body;
    if (group->anchor || expr_hint(body->rows) < LEAST_ELEMENTS || changes_memory(body))
        return (Tile){0};
    Survey found = survey(body);
    int lanes = schedule_count_lanes(body, body->rows, most_lanes);
    int64_t unit = (int64_t)lanes * 8; /* eight threads' packs fill a line of the cache */
    if (divides(body, found.transposed, WARP))
        return transposing_tile(body, found.transposed, lanes);
    if (found.repeated_bytes >= 2 * found.streamed_bytes && divides(body, found.repeated, unit) &&
        expr_is_multiple(found.repeated, unit))
        return repeating_tile(found.repeated, lanes);
    if (divides(body, found.divided, LONG_ROW) && !expr_is_multiple(found.divided, lanes))
        return (Tile){count_turns(&found, 1), TURNS_ALONG, THREADS, THREADS, .lanes = 1,
                      found.divided};
    int turns = count_turns(&found, lanes);
    return turns > 1 ? (Tile){turns, TURNS_ALONG, FLAT_THREADS, FLAT_THREADS, lanes} : (Tile){0};
}

/* Planning */

static int turns_in(const Tile *tile, TurnOrder order) {
    return tile->order == order ? tile->turns : 1;
}

/* A thin domain gets a block of its own shape. */
static void shape_block(Geometry *g, const Tile *tile) {
    int64_t rows = expr_hint(g->rows) / turns_in(tile, TURNS_ACROSS);
    while (g->along > tile->strip && g->along > expr_hint(g->steps))
        g->along /= 2;
    while (g->along < THREADS && THREADS / g->along > rows)
        g->along *= 2;
    g->across = THREADS / g->along;
}

static Geometry plan(const Group *group, int most_lanes) {
    const Body *body = group->body;
    Ir *ir = body->f->ir;
    Tile tile = choose_tile(group, most_lanes);
    if (tile.order != TURNS_ADJACENT)
        tile.turns = schedule_scale(tile.turns, group->doublings, 1, MAX_TURNS);
    int adjacent = turns_in(&tile, TURNS_ADJACENT);
    Geometry g = {tile.lanes,
                  .across = 1,
                  tile.along,
                  .rows = ir_int(ir, 1),
                  .unrolled = tile.turns,
                  .walks_rows = true,
                  .details = arena_copy(ir->arena, &tile, sizeof tile)};
    g.steps = expr_over(tile.length ? tile.length : body->rows, tile.lanes);
    if (tile.length) {
        g.rows = expr_over(expr_div(body->rows, tile.length), adjacent);
        shape_block(&g, &tile);
    }
    g.x = expr_variable(g.rows, tile.order == TURNS_ACROSS ? USES_STEP : 0);
    g.r = expr_variable(g.steps, tile.order == TURNS_ALONG ? USES_STEP : 0);
    g.c = expr_variable(ir_int(ir, adjacent), USES_STEP);
    g.l = expr_variable(ir_int(ir, g.lanes), USES_LANE);
    const Expr *row = expr_add(expr_times(g.x, adjacent), g.c);
    const Expr *pack = expr_add(expr_mul(row, g.steps), g.r);
    g.row = expr_add(expr_times(pack, g.lanes), g.l);
    g.step = ir_int(ir, 0);
    return g;
}

/* Whether some tiles overlap, or some threads are past an edge. */
static bool repeats_work(const Geometry *g) {
    const Tile *tile = g->details;
    return !expr_is_multiple(g->steps, (int64_t)g->along * turns_in(tile, TURNS_ALONG)) ||
           !expr_is_multiple(g->rows, (int64_t)g->across * turns_in(tile, TURNS_ACROSS));
}

static bool accepts(const Group *group, int most_lanes) {
    if (!choose_tile(group, most_lanes).turns)
        return false;
    Geometry g = plan(group, most_lanes);
    return !group->has_donor || !repeats_work(&g);
}

/* Emitting */

/* A tile that would pass the edge is moved back, and overlaps its neighbour. So no access needs a
 * test, and all of a thread's loads can be under way at once. */
static void define_coordinate(Emitter *e, bool along, int turns) {
    const Geometry *g = &e->geometry;
    const Expr *extent = along ? g->steps : g->rows;
    int threads = along ? g->along : g->across, size = threads * turns;
    const char *turn = turns > 1 ? arena_format(e->ir->arena, " + c * %d", threads) : "";
    char name = along ? 'r' : 'x';
    if (expr_is(extent, 1))
        return;
    if (expr_proves_le(ir_int(e->ir, size), extent))
        line(e, "const index %c = minimum<index>(%c_tile * %d, %s) + %c_thread%s;", name, name,
             size, spell_index(e, expr_plus(extent, -size)), name, turn);
    else
        line(e, "const index %c = minimum<index>(%c_tile * %d + %c_thread%s, %s);", name, name,
             size, name, turn, spell_index(e, expr_plus(extent, -1)));
}

static const Expr *count_tiles_along(const Geometry *g) {
    return schedule_count_blocks(g->steps, g->along * turns_in(g->details, TURNS_ALONG));
}

static void locate_thread(Emitter *e, int strip) {
    const Geometry *g = &e->geometry;
    if (expr_is(g->rows, 1)) {
        line(e, "const index r_tile = block, r_thread = threadIdx.x;");
        return;
    }
    line(e, "const index tiles = %s;", spell_index(e, count_tiles_along(g)));
    line(e, "const index x_tile = quotient(block, tiles), r_tile = rest(block, tiles);");
    line(e, "const index x_thread = threadIdx.x / %d %% %d;", strip, g->across);
    line(e, "const index r_thread = threadIdx.x %% %d + threadIdx.x / %d * %d;", strip,
         strip * g->across, strip);
}

static const Expr *emit(Emitter *e) {
    const Geometry *g = &e->geometry;
    const Tile *tile = g->details;
    const Phase *phase = e->phases.at[0];
    locate_thread(e, tile->strip);
    if (tile->order != TURNS_ACROSS)
        define_coordinate(e, false, 1);
    if (tile->order != TURNS_ALONG)
        define_coordinate(e, true, 1);
    emit_declarations(e, &phase->once);
    emit_work(e, &phase->once, &(Access){0});

    emit_start_of_squares(e, &phase->walk);
    line(e, "%s for (int c = 0; c < %d; c++) {", emitter_unrolling(e->rolls_walks), tile->turns);
    if (tile->order != TURNS_ADJACENT)
        define_coordinate(e, tile->order == TURNS_ALONG, tile->turns);
    emit_work(e, &phase->walk, &(Access){0});
    line(e, "}");
    emit_end_of_squares(e, &phase->walk);

    const Expr *across = schedule_count_blocks(g->rows, g->across * turns_in(tile, TURNS_ACROSS));
    return expr_mul(across, count_tiles_along(g));
}

const Schedule SCHEDULE_TILE = {accepts, plan, emit};
