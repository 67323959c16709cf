/* What stands around a kernel's stages: each thread's coordinates, and its turns. */
#include "daemon/compiler/emit/emitter.h"

void emitter_line(Emitter *e, const char *format, ...) {
    e->depth -= format[0] == '}';
    text_add(&e->text, "%*s", 4 * e->depth, "");
    va_list args;
    va_start(args, format);
    text_add_list(&e->text, format, args);
    va_end(args);
    e->depth += e->text.data[e->text.length - 1] == '{';
    text_put(&e->text, "\n");
}

static const char *spell_constant(Emitter *e, int64_t number) {
    return spell_index(e, ir_int(e->p, number));
}

/* A tile that would pass the edge is moved back, and overlaps its neighbour. So no access needs a
 * test, and all of a thread's loads can be under way at once. */
static void tile_coordinate(Emitter *e, bool along, int turns) {
    const Schedule *s = &e->schedule;
    const Expr *extent = along ? s->steps : s->rows;
    int threads = along ? s->along : s->across, size = threads * turns;
    const char *turn = turns > 1 ? arena_format(e->p->arena, " + c * %d", threads) : "";
    char name = along ? 'r' : 'x';
    if (expr_is(extent, 1))
        return;
    if (expr_proves_le(ir_int(e->p, size), extent))
        line(e, "const index %c = minimum<index>(%c_tile * %d, %s) + %c_thread%s;", name, name,
             size, spell_index(e, expr_plus(extent, -size)), name, turn);
    else
        line(e, "const index %c = minimum<index>(%c_tile * %d + %c_thread%s, %s);", name, name,
             size, name, turn, spell_index(e, expr_plus(extent, -1)));
}

static void open_tile(Emitter *e) {
    const Schedule *s = &e->schedule;
    int strip = s->tile.strip;
    if (expr_is(s->rows, 1)) {
        line(e, "const index r_tile = block, r_thread = threadIdx.x;");
    } else {
        line(e, "const index tiles = %s;", spell_index(e, schedule_tiles_along(s)));
        line(e, "const index x_tile = quotient(block, tiles), r_tile = rest(block, tiles);");
        line(e, "const index x_thread = threadIdx.x / %d %% %d;", strip, s->across);
        line(e, "const index r_thread = threadIdx.x %% %d + threadIdx.x / %d * %d;", strip,
             strip * s->across, strip);
    }
    if (s->tile.order != TURNS_ACROSS)
        tile_coordinate(e, false, 1);
    if (s->tile.order != TURNS_ALONG)
        tile_coordinate(e, true, 1);
}

void emitter_open_turns(Emitter *e) {
    const Tile *tile = &e->schedule.tile;
    line(e, "UNROLLED for (int c = 0; c < %d; c++) {", tile->turns);
    if (tile->order != TURNS_ADJACENT)
        tile_coordinate(e, tile->order == TURNS_ALONG, tile->turns);
}

static void open_band(Emitter *e) {
    const Schedule *s = &e->schedule;
    line(e, "const index t = threadIdx.x %% %d, band = %s;", s->along, spell_constant(e, s->band));
    line(e, "const bool live = true;");
    EACH (member, e->body->members)
        if (member->is_banded)
            line(e, "float sums%zu[%d][%d] = {};", member_at, s->chunks, s->lanes);
    line(e, "UNROLLED_BY(1) for (index team = threadIdx.x / %d; team < band; team += %d) {",
         s->along, s->across);
    line(e, "const index x = block * band + team;");
    line(e, "const bool has_next = team + %d < band;", s->across);
}

static void close_band(Emitter *e) {
    const Schedule *s = &e->schedule;
    line(e, "}");
    EACH (member, e->body->members) {
        if (!member->is_banded || !e->body->f->of[member->node->id].escapes)
            continue;
        const char *buffer = spell_buffer(e, member->node, true, false);
        const char *length = spell_index(e, e->body->length);
        line(e, "store_columns<%d, %d>(%s + block * %s, %s, sums%zu);", s->along, s->across, buffer,
             length, spell_index(e, s->steps), member_at);
    }
}

static void open_rows(Emitter *e) {
    const Schedule *s = &e->schedule;
    const char *rows = spell_index(e, s->rows);
    bool column = s->kind == SCHEDULE_COLUMN;
    int inner = column ? s->across : s->along;
    line(e, "const index t = threadIdx.x %c %d;", column ? '/' : '%', inner);
    line(e, "const index mine = block * %d + index(threadIdx.x %c %d);", s->across,
         column ? '%' : '/', inner);
    if (expr_is_multiple(s->rows, s->across))
        line(e, "const bool live = true;");
    else
        line(e, "const bool live = mine < %s;", rows);
    line(e, "const index x = live ? mine : 0;");
}

void emitter_open_frame(Emitter *e) {
    const Schedule *s = &e->schedule;
    if (s->kind == SCHEDULE_POINTWISE) {
        line(e, "const index x = block * %d + index(threadIdx.x);", s->across);
        line(e, "if (x >= index(%s)) return;", spell_integer(e, s->rows));
    } else if (s->kind == SCHEDULE_TILE) {
        open_tile(e);
    } else if (s->band) {
        open_band(e);
    } else {
        open_rows(e);
    }
}

void emitter_close_frame(Emitter *e) {
    if (e->schedule.band)
        close_band(e);
}
