#include "daemon/compiler/schedule/schedule.h"

enum {
    POINTWISE_THREADS = 256,
    ROW_THREADS = 128,
    COLUMN_THREADS = 256,
    FEW_COLUMNS = 4096,
    LONGEST_ON_CHIP =
        1 << 14,     /* two such rows fit in a processor, so one loads while the other computes */
    MAX_CHUNKS = 16, /* bounds the unrolling, and so NVRTC's time */
    EASY_ELEMENTS = 16,        /* per thread, at which enough threads stay resident */
    REGISTERS_PER_ELEMENT = 2, /* one holds it; as many again are left for the work */
};

const char *schedule_name(ScheduleKind kind) {
    static const char *const names[] = {"pointwise", "tile", "row", "column", "scan"};
    return names[kind];
}

int schedule_power_of_two(int64_t wanted, int least, int most) {
    int power = least;
    while (power < most && power < wanted)
        power *= 2;
    return power;
}

static int64_t ceil_div(int64_t a, int64_t b) {
    return a / b + (a % b > 0);
}

/* As many elements as make 16 bytes of the narrowest large tensor, and divide the extent. */
static int count_lanes(const Fusion *f, const Group *group, const Expr *extent) {
    int64_t points = expr_hint(expr_mul(group->body->rows, group->body->length));
    int narrowest = dtype_info(F64)->bytes;
    EACH (node, group->body->visited) {
        int bytes = dtype_info(node->dtype)->bytes;
        if (f->of[node->id].escapes && expr_hint(ir_numel(f->p, node)) >= points / 4)
            narrowest = bytes < narrowest ? bytes : narrowest;
    }
    int lanes = schedule_power_of_two(ALIGNMENT / narrowest, 1, MAX_LANES);
    while (!expr_is_multiple(extent, lanes))
        lanes /= 2;
    return lanes;
}

static void plan_row(Schedule *s, const Target *target) {
    int64_t steps = expr_hint(s->steps), rows = expr_hint(s->rows);
    int64_t resident = (int64_t)target->processors * target->threads_per_processor;
    int most = target->threads_per_block;
    int room = target->registers_per_block / most / REGISTERS_PER_ELEMENT / s->lanes;
    room = room < MAX_CHUNKS ? room : MAX_CHUNKS;

    /* One warp needs no barrier, so it gets a row if it has room for it. */
    int easy = EASY_ELEMENTS / s->lanes;
    s->along = steps <= (int64_t)WARP * room
                   ? schedule_power_of_two(steps, 1, WARP)
                   : schedule_power_of_two(ceil_div(steps, easy), WARP, most);
    while (s->along < steps && s->along < most && rows < resident / 4 / s->along)
        s->along *= 2;
    if (s->band && s->along < WARP)
        s->along = WARP;
    if (expr_is_constant(s->steps) && ceil_div(steps, s->along) <= room &&
        steps * s->lanes <= LONGEST_ON_CHIP)
        s->chunks = (int)ceil_div(steps, s->along);
    s->across = s->along < ROW_THREADS ? ROW_THREADS / s->along : 1;
}

static void plan_column(Schedule *s, const Target *target) {
    int64_t steps = expr_hint(s->steps), rows = expr_hint(s->rows);
    int64_t wanted = (int64_t)target->processors * target->threads_per_processor / 2;
    int narrowest = schedule_power_of_two(rows, 1, 8); /* 8 threads' packs fill a 128-byte line */
    int most = schedule_power_of_two(steps / 4, 1, COLUMN_THREADS / narrowest);
    s->along = schedule_power_of_two(wanted / (rows > 0 ? rows : 1), 1, most);
    int least = s->along < WARP ? WARP / s->along : 1;
    s->across = schedule_power_of_two(rows, least, COLUMN_THREADS / s->along);
}

Schedule schedule_choose(const Fusion *f, const Group *group, bool vectorize) {
    const Node *anchor = group->anchor;
    Schedule s = {.lanes = 1, .along = 1, .rows = group->body->rows, .steps = group->body->length};
    s.kind = !anchor                 ? SCHEDULE_POINTWISE
             : anchor->op == OP_SCAN ? SCHEDULE_SCAN
             : reduces_rows(anchor)  ? SCHEDULE_ROW
                                     : SCHEDULE_COLUMN;
    const Expr **extent = s.kind == SCHEDULE_ROW ? &s.steps : &s.rows;
    if (vectorize && s.kind != SCHEDULE_SCAN && group->members.at[0]->op != OP_SCATTER)
        s.lanes = count_lanes(f, group, *extent);
    /* A few columns need all the threads that they can give work to. */
    if (s.kind == SCHEDULE_COLUMN && expr_hint(s.rows) <= FEW_COLUMNS)
        s.lanes = 1;
    *extent = expr_over(*extent, s.lanes);

    if (s.kind == SCHEDULE_ROW) {
        EACH (member, group->body->members)
            s.band = member->is_banded ? reduction_length(f->p, member->node)->min : s.band;
        plan_row(&s, f->p->job->target);
    } else if (s.kind == SCHEDULE_COLUMN) {
        plan_column(&s, f->p->job->target);
    } else if (s.kind == SCHEDULE_SCAN) {
        s.along = WARP;
        s.across = ROW_THREADS / WARP;
    } else {
        s.across = POINTWISE_THREADS;
        schedule_tile(&s, group->body);
    }
    return s;
}

const Expr *schedule_tiles_along(const Schedule *s) {
    int turns = s->tile.order == TURNS_ALONG ? s->tile.turns : 1;
    return expr_ceil_div(s->steps, expr_int(s->steps->algebra, (int64_t)s->along * turns));
}

const Expr *schedule_blocks(const Schedule *s) {
    bool is_tiled = s->kind == SCHEDULE_TILE;
    int64_t rows =
        s->band ? s->band : s->across * (s->tile.order == TURNS_ACROSS ? s->tile.turns : 1);
    const Expr *across = expr_ceil_div(s->rows, expr_int(s->rows->algebra, rows));
    return is_tiled ? expr_mul(across, schedule_tiles_along(s)) : across;
}
