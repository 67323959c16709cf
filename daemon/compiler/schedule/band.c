#include "daemon/compiler/schedule/band.h"

enum { BAND_UNIT = 16 }; /* divides every band */
/* A thread holds a sum for each of its elements of a row, which bounds the first two. */
enum { MAX_SUMS = 4, LONGEST_ROW = 4096, SHORTEST_ROW = 128 };

int64_t band_choose(const Target *target, const Expr *rows, const Expr *length) {
    if (!expr_is_constant(rows) || !expr_is_constant(length) || length->min < SHORTEST_ROW ||
        length->min > LONGEST_ROW)
        return 0;
    /* Two blocks fit a processor whatever registers they need, so none waits for a second wave. */
    int64_t most = (int64_t)target->processors * 2;
    for (int64_t bands = most; bands > most / 2; bands--)
        if (rows->min && rows->min % (bands * BAND_UNIT) == 0)
            return rows->min / bands;
    return 0;
}

static int count_sums(const Body *body) {
    int count = 0;
    EACH (member, body->members)
        count += member->is_term;
    return count;
}

bool band_adopt(Body *body, Node *node) {
    Ir *ir = body->f->ir;
    Node *x = node->operands[0];
    int64_t band = band_choose(ir->session->target, body->rows, body->length);
    if (!band || !reduces_rows(body->anchor) || count_sums(body) == MAX_SUMS ||
        node->with.combiner != OP_ADD || node->dtype != F32 ||
        !expr_is(reduction_length(ir, node), band) ||
        ir_numel(ir, x) != expr_mul(body->rows, body->length))
        return false;
    const Expr *position = expr_add(expr_mul(body->row, body->length), body->step);
    Dims index, strides = dims_dense(&x->sizes, ir_order(x));
    int dim = __builtin_ctz(node->with.axes);
    if (!body->proven && (position != body_point_position(body) || node->with.axes != 1u << dim ||
                          strides.at[dim] != body->length))
        return false;
    index_split(&index, position, &x->sizes, ir_order(x), ~0u);
    Scalar *term = body_evaluate(body, x, &index, NULL);
    return body_admit(body, (Member){node, .per_point = true, .is_term = true, body->step, term});
}

int64_t band_rows(const Body *body) {
    EACH (member, body->members)
        if (member->is_term)
            return reduction_length(body->f->ir, member->node)->min;
    return 0;
}

/* A band's rows are taken one after another, by too few threads to hide memory's delay. */
static void prefetch_next_row(Emitter *e, const Scalar *load, const char *buffer,
                              const Expr *first) {
    const Geometry *g = &e->geometry;
    const Expr *length = e->body->length;
    if (load->index == expr_add(expr_mul(g->row, length), g->step))
        line(e, "if (has_next) prefetch(%s + %s);", buffer,
             spell_index(e, expr_add(first, expr_times(length, g->across))));
}

static void add_to_sum(Emitter *e, const Member *member, const char *value) {
    line(e, "sums%zu[c][%s] += %s;", emitter_member_number(e, member), e->in_lanes ? "l" : "0",
         value);
}

static void store_sum(Emitter *e, const Member *member) {
    const Geometry *g = &e->geometry;
    const char *buffer = spell_buffer(e, member->node, true, false);
    const char *length = spell_index(e, e->body->length);
    line(e, "store_columns<%d, %d>(%s + block * %s, %s, sums%zu);", g->along, g->across, buffer,
         length, spell_index(e, g->steps), emitter_member_number(e, member));
}

const Expr *band_emit(Emitter *e) {
    const Geometry *g = &e->geometry;
    int64_t band = band_rows(e->body);
    line(e, "const index t = threadIdx.x %% %d, band = %s;", g->along,
         spell_index(e, ir_int(e->ir, band)));
    line(e, "const bool live = true;");
    EACH (member, e->body->members)
        if (member->is_term)
            line(e, "float sums%zu[%d][%d] = {};", member_at, g->chunks, g->lanes);

    line(e, "UNROLLED_BY(1) for (index team = threadIdx.x / %d; team < band; team += %d) {",
         g->along, g->across);
    line(e, "const index x = block * band + team;");
    line(e, "const bool has_next = team + %d < band;", g->across);
    teams_emit_phases(e, TEAMS_ADJACENT,
                      (Access){.after_load = prefetch_next_row, .add_term = add_to_sum});
    line(e, "}");

    EACH (member, e->body->members)
        if (member->is_term && e->body->f->of[member->node->id].escapes)
            store_sum(e, member);
    return schedule_count_blocks(g->rows, band);
}
