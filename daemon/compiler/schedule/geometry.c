/* The arithmetic that the schedules' plans share. */
#include "daemon/compiler/schedule/schedule.h"

int schedule_power_of_two(int64_t wanted, int least, int most) {
    int power = least;
    while (power < most && power < wanted)
        power *= 2;
    return power;
}

int schedule_scale(int count, int doublings, int least, int most) {
    int wanted = doublings < 0 ? count >> -doublings : count << doublings;
    return wanted >= least && wanted <= most ? wanted : count;
}

int schedule_count_lanes(const Body *body, const Expr *extent, int most_lanes) {
    const Fusion *f = body->f;
    int64_t points = expr_hint(expr_mul(body->rows, body->length));
    int narrowest = dtype_info(F64)->bytes;
    EACH (node, body->visited) {
        int bytes = dtype_info(node->dtype)->bytes;
        if (f->of[node->id].escapes && expr_hint(ir_numel(f->ir, node)) >= points / 4)
            narrowest = bytes < narrowest ? bytes : narrowest;
    }
    int lanes = schedule_power_of_two(ALIGNMENT / narrowest, 1, most_lanes);
    while (!expr_is_multiple(extent, lanes))
        lanes /= 2;
    return lanes;
}

const Expr *schedule_count_blocks(const Expr *extent, int64_t each) {
    return expr_ceil_div(extent, expr_int(extent->algebra, each));
}

static Geometry geometry_new(const Ir *ir, const Expr *rows, const Expr *steps, int lanes) {
    Geometry g = {lanes, .across = 1, .along = 1, rows, steps, .c = ir_int(ir, 0)};
    g.row = g.x = expr_variable(rows, 0);
    g.step = g.r = expr_variable(steps, USES_STEP);
    g.l = expr_variable(ir_int(ir, lanes), USES_LANE);
    return g;
}

Geometry geometry_with_lanes_along(const Body *body, int lanes) {
    Geometry g = geometry_new(body->f->ir, body->rows, expr_over(body->length, lanes), lanes);
    g.step = expr_add(expr_times(g.r, lanes), g.l);
    return g;
}

Geometry geometry_with_lanes_across(const Body *body, int lanes) {
    Geometry g = geometry_new(body->f->ir, expr_over(body->rows, lanes), body->length, lanes);
    g.row = expr_add(expr_times(g.x, lanes), g.l);
    return g;
}
