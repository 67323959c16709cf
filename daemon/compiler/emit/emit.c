/* Writes a kernel's statements, stage by stage. */
#include <string.h>

#include "daemon/compiler/emit/emitter.h"

enum { MAX_NAME_PARTS = 4 };

static bool by_lane(const Scalar *scalar) {
    return scalar->uses & USES_LANE;
}

static bool is_array(const Emitter *e, const Scalar *scalar) {
    return *spell_subscripts(e, scalar, false);
}

static void open_lanes(Emitter *e) {
    line(e, "UNROLLED for (int l = 0; l < %d; l++) {", e->schedule.lanes);
}

static void define(Emitter *e, const Scalar *scalar) {
    const char *value = spell_definition(e, scalar);
    if (is_array(e, scalar))
        line(e, "%s = %s;", spell_use(e, scalar), value);
    else
        line(e, "const %s %s = %s;", spell_scalar_type(scalar), spell_name(e, scalar), value);
}

static void load_pack(Emitter *e, const Scalar *scalar) {
    const Expr *first = emitter_pack_address(e, scalar->source, scalar->index, scalar->mask);
    if (!first)
        return;
    const char *buffer = spell_buffer(e, scalar->source, false, true);
    const char *address = spell_index(e, first),
               *mask = scalar->mask ? spell_use(e, scalar->mask) : "true";
    line(e, "const auto %s_pack = load_pack<%d>(%s, %s, %s);", spell_name(e, scalar),
         e->schedule.lanes, buffer, address, mask);
    /* A band's rows are taken one after another, by too few threads to hide memory's delay. */
    const Expr *length = e->body->length;
    if (e->schedule.band && scalar->index == expr_add(expr_mul(e->row, length), e->body->step))
        line(e, "if (has_next) prefetch(%s + %s);", buffer,
             spell_index(e, expr_add(first, expr_times(length, e->schedule.across))));
}

/* A transposed tensor is read in packs that run across the turns, one for each lane. */
static void load_square(Emitter *e, const Scalar *scalar) {
    const Expr *first = emitter_turns_address(e, scalar);
    if (!first)
        return;
    int side = e->schedule.lanes;
    const char *name = spell_name(e, scalar),
               *buffer = spell_buffer(e, scalar->source, false, true);
    line(e, "Pack<%s, %d> %s_square[%d];", spell_stored_type(scalar->dtype), side, name, side);
    open_lanes(e);
    const char *address = spell_index(e, first),
               *mask = scalar->mask ? spell_use(e, scalar->mask) : "true";
    line(e, "%s_square[l] = load_pack<%d>(%s, %s, %s);", name, side, buffer, address, mask);
    line(e, "}");
}

/* Rows past the end are computed, so that every thread meets the barriers, but never stored. What
 * all of a row's threads know is stored by the first. */
static const char *store_guard(const Emitter *e, const Member *member) {
    if (!e->group->anchor)
        return "";
    if (!member->per_point)
        return "if (live && t == 0) ";
    return e->schedule.kind == SCHEDULE_SCAN ? "if (live && within) " : "if (live) ";
}

static const Expr *store_pack_address(const Emitter *e, const Member *member) {
    return member->is_banded ? NULL : emitter_pack_address(e, member->node, member->address, NULL);
}

static bool stores_by_lane(const Member *member) {
    return by_lane(member->value) || (member->address->uses & USES_LANE);
}

static size_t member_number(const Emitter *e, const Member *member) {
    size_t number = 0;
    while (e->body->members.at[number] != member)
        number++;
    return number;
}

static void store(Emitter *e, const Member *member) {
    const char *value = spell_use(e, member->value);
    if (member->is_banded) {
        line(e, "sums%zu[c][%s] += %s;", member_number(e, member), e->in_lanes ? "l" : "0", value);
        return;
    }
    if (store_pack_address(e, member)) {
        line(e, "put(out%zu, l, %s);", member_number(e, member), value);
        return;
    }
    const char *buffer = spell_buffer(e, member->node, true, false);
    line(e, "%s%s(%s[%s], %s);", store_guard(e, member),
         member->node->op == OP_SCATTER && member->node->with.combiner == OP_ADD ? "add_atomically"
                                                                                 : "put",
         buffer, spell_index(e, member->address), value);
}

static void emit_lanes(Emitter *e, const Stage *stage) {
    bool any = stage->reductions.count;
    EACH (scalar, stage->scalars)
        any |= by_lane(scalar);
    EACH (member, stage->stores)
        any |= stores_by_lane(member);
    if (!any)
        return;
    if ((e->in_lanes = e->schedule.lanes > 1))
        open_lanes(e);
    EACH (scalar, stage->scalars)
        if (by_lane(scalar))
            define(e, scalar);
    EACH (reduction, stage->reductions) {
        const char *total = spell_use(e, reduction);
        line(e, "%s = %s::of(%s, %s);", total, spell_combiner(reduction->op), total,
             spell_use(e, reduction->operands[0]));
    }
    EACH (member, stage->stores)
        if (stores_by_lane(member))
            store(e, member);
    if (e->in_lanes)
        line(e, "}");
    e->in_lanes = false;
}

static void emit_work(Emitter *e, const Stage *stage) {
    EACH (scalar, stage->scalars) {
        if (!by_lane(scalar))
            define(e, scalar);
        else if (scalar->kind == SCALAR_LOAD)
            load_pack(e, scalar);
    }
    EACH (member, stage->stores)
        if (store_pack_address(e, member))
            line(e, "Pack<%s, %d> out%zu;", spell_stored_type(member->node->dtype),
                 e->schedule.lanes, member_number(e, member));
    emit_lanes(e, stage);
    EACH (member, stage->stores) {
        const Expr *first = store_pack_address(e, member);
        if (first) {
            const char *buffer = spell_buffer(e, member->node, true, true);
            line(e, "%sstore_pack(%s, %s, out%zu);", store_guard(e, member), buffer,
                 spell_index(e, first), member_number(e, member));
        } else if (!stores_by_lane(member)) {
            store(e, member);
        }
    }
}

/* Enough turns for about 64 bytes of loads in flight for each thread. More only cost NVRTC time. */
static int count_unrolled(const Emitter *e, const Stage *stage) {
    int bytes = 0;
    EACH (scalar, stage->scalars)
        if (scalar->kind == SCALAR_LOAD)
            bytes += dtype_info(scalar->dtype)->bytes * (by_lane(scalar) ? e->schedule.lanes : 1);
    return bytes <= 4 ? 16 : bytes <= 16 ? 4 : bytes <= 48 ? 2 : 1;
}

static void open_walk(Emitter *e, const Stage *stage) {
    const Schedule *s = &e->schedule;
    const char *steps = spell_index(e, s->steps);
    if (s->kind == SCHEDULE_SCAN) {
        const Scalar *scan = stage->stores.at[0]->value;
        line(e, "%s carry = %s;", spell_type(scan->dtype),
             spell_number(e->p->arena, scan->dtype, op_identity(scan->op, scan->dtype)));
        line(e, "for (index first = 0; first < %s; first += %d) {", steps, s->along);
        line(e, "const bool within = first + t < %s;", steps);
        line(e, "const index r = within ? first + t : first;");
    } else if (s->chunks) {
        line(e, "UNROLLED for (int c = 0; c < %d; c++) {", s->chunks);
        line(e, "const index r = c * %d + t;", s->along);
        if (!expr_is_multiple(s->steps, s->along))
            line(e, "if (c == %d && r >= %s) break;", s->chunks - 1, steps);
    } else {
        line(e, "UNROLLED_BY(%d) for (index r = t; r < %s; r += %d) {", count_unrolled(e, stage),
             steps, s->along);
    }
}

static void for_each_lane(Emitter *e, const Scalar *scalar, const char *value) {
    if (by_lane(scalar))
        open_lanes(e);
    line(e, "%s = %s;", spell_use(e, scalar), value);
    if (by_lane(scalar))
        line(e, "}");
}

static void declare(Emitter *e, const Scalar *scalar) {
    line(e, "%s %s%s;", spell_scalar_type(scalar), spell_name(e, scalar),
         spell_subscripts(e, scalar, true));
}

static void emit_stage(Emitter *e, const Stage *stage) {
    const Schedule *s = &e->schedule;
    Arena *arena = e->p->arena;
    if (!stage->scalars.count && !stage->reductions.count && !stage->stores.count)
        return;
    EACH (scalar, stage->scalars)
        if (is_array(e, scalar))
            declare(e, scalar);
    EACH (total, stage->reductions) {
        declare(e, total);
        for_each_lane(e, total,
                      spell_number(arena, total->dtype, op_identity(total->op, total->dtype)));
    }
    EACH (scalar, stage->scalars)
        load_square(e, scalar);
    if (stage->walks && s->kind == SCHEDULE_TILE)
        emitter_open_turns(e);
    else if (stage->walks)
        open_walk(e, stage);
    emit_work(e, stage);
    if (stage->walks)
        line(e, "}");
    EACH (total, stage->reductions)
        line(e, "reduce_threads<%s, %d, %d, %d, %d>(%s%s);", spell_combiner(total->op),
             s->kind == SCHEDULE_COLUMN ? s->across : 1, s->along, s->across * s->along,
             by_lane(total) ? s->lanes : 1, by_lane(total) ? "" : "&", spell_name(e, total));
}

/* Indices are 32 bits wide if every tensor that the kernel touches is small enough. Where that
 * depends on a symbol, it becomes a launch condition. */
static void bound_extent(Emitter *e, const Expr *extent) {
    if (extent->max <= NARROW_LIMIT && extent->min >= -NARROW_LIMIT)
        return;
    if (extent->min > NARROW_LIMIT || e->p->job->options->wide_index)
        e->kernel->wide = true;
    else
        PUSH(e->p->arena, e->kernel->narrow, extent);
}

static void choose_index_width(Emitter *e) {
    bound_extent(e, expr_mul(e->body->rows, e->body->length));
    EACH (node, e->body->visited)
        bound_extent(e, ir_numel(e->p, node));
    EACH (buffer, e->kernel->buffers)
        bound_extent(e, dims_span(e->p->algebra, &buffer->node->sizes, &buffer->node->strides));
    if (e->kernel->wide)
        e->kernel->narrow.count = 0;
}

/* Such as "row_add_layer_norm": the schedule, and the first rules that did work in it. */
static const char *make_name(const Emitter *e) {
    Text name = text_new(e->p->arena);
    text_put(&name, schedule_name(e->schedule.kind));
    int parts = 0;
    EACH (node, e->body->visited) {
        OpClass class = ir_class(node);
        const NodeFacts *facts = &e->body->f->of[node->id];
        bool is_read = facts->stored && facts->group != e->group;
        if (is_read || class == CLASS_VIEW || class == CLASS_SOURCE || parts == MAX_NAME_PARTS)
            continue;
        const char *part =
            arena_format(name.arena, "_%s", node->origin + strspn(node->origin, "_"));
        if (!strstr(name.data, part)) {
            text_put(&name, part);
            parts++;
        }
    }
    return name.data;
}

static Emitter *prepare(const Fusion *f, const Group *group, bool vectorize) {
    Program *p = f->p;
    Emitter *e = NEW(p->arena, Emitter);
    *e = (Emitter){p,
                   group,
                   schedule_choose(f, group, vectorize),
                   .kernel = NEW(p->arena, Kernel),
                   .text = text_new(p->arena),
                   .depth = 1};
    const Schedule *s = &e->schedule;
    Body *body = e->body = body_new(f, group->anchor ? group->anchor : group->members.at[0]);
    e->row = expr_variable(s->rows, s->tile.order == TURNS_ACROSS ? USES_STEP : 0);
    e->step = expr_variable(s->steps, s->tile.order == TURNS_ALONG ? USES_STEP : 0);
    int adjacent = s->tile.order == TURNS_ADJACENT ? s->tile.turns : 1;
    e->turn = expr_variable(ir_int(p, adjacent), USES_STEP);
    body->row = expr_add(expr_times(e->row, adjacent), e->turn);
    if (s->kind == SCHEDULE_TILE)
        body->row = expr_add(expr_mul(body->row, s->steps), e->step);
    else
        body->step = e->step;
    e->lane = expr_variable(ir_int(p, s->lanes), USES_LANE);
    const Expr **widened = s->kind == SCHEDULE_ROW ? &body->step : &body->row;
    *widened = expr_add(expr_times(*widened, s->lanes), e->lane);
    body->lanes = s->lanes;
    body->proven = true;
    EACH (member, group->members)
        if (!body_add(body, member))
            JOB_BUG(p->job, "node %%%d no longer fits its kernel", member->id);
    return e;
}

static bool has_packs(const Emitter *e) {
    EACH (scalar, e->body->scalars)
        if (scalar->kind == SCALAR_LOAD &&
            emitter_pack_address(e, scalar->source, scalar->index, scalar->mask))
            return true;
    EACH (member, e->body->members)
        if (e->body->f->of[member->node->id].escapes && store_pack_address(e, member))
            return true;
    return false;
}

Kernel *emit_kernel(const Fusion *f, const Group *group) {
    bool stores = false;
    EACH (member, group->members)
        stores |= f->of[member->id].escapes && !expr_is(ir_numel(f->p, member), 0);
    if (!stores)
        return NULL;
    /* Lanes that make no wide access would only spread a warp's narrow ones apart. */
    Emitter *e = prepare(f, group, true);
    if (e->schedule.lanes > 1 &&
        !(has_packs(e) && job_applies(f->p->job, PASS_VECTORIZE, group->members.at[0]->call)))
        e = prepare(f, group, false);
    emitter_plan_stages(e);
    emitter_open_frame(e);
    for (int i = 0; i < e->stage_count; i++)
        emit_stage(e, &e->stages[i]);
    emitter_close_frame(e);
    choose_index_width(e);

    Kernel *kernel = e->kernel;
    kernel->threads = e->schedule.across * e->schedule.along;
    kernel->blocks = schedule_blocks(&e->schedule);
    kernel->name = make_name(e);
    kernel->call = group->members.at[0]->call;
    kernel->statements = e->text.data;
    return kernel;
}
