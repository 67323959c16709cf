/* Writes the statements of one segment, for a schedule to put its loops around. What all lanes
 * share comes first, with the 16-byte loads; then one unrolled loop over the lanes; then the
 * 16-byte stores. */
#include "daemon/compiler/emit/emitter.h"

void emit_line(Emitter *e, const char *format, ...) {
    Listing *listing = e->listing;
    Text *text = &listing->text;
    listing->depth -= format[0] == '}';
    text_add(text, "%*s", 4 * listing->depth, "");
    va_list args;
    va_start(args, format);
    text_add_list(text, format, args);
    va_end(args);
    listing->depth += text->data[text->length - 1] == '{';
    text_put(text, "\n");
}

void emit_start(Emitter *e) {
    if (e->kernel->overlaps)
        line(e, "let_next_kernel_start();");
}

void emit_wait(Emitter *e) {
    if (e->kernel->overlaps)
        line(e, "wait_for_earlier_kernels();");
}

static bool by_lane(const Scalar *scalar) {
    return scalar->uses & USES_LANE;
}

static bool is_array(const Emitter *e, const Scalar *scalar) {
    return *spell_subscripts(e, scalar, false);
}

static void open_lanes(Emitter *e, bool is_rolled) {
    line(e, "%s for (int l = 0; l < %d; l++) {", emitter_unrolling(is_rolled), e->geometry.lanes);
}

void emit_definition(Emitter *e, const Scalar *scalar) {
    const char *value = spell_definition(e, scalar);
    if (is_array(e, scalar))
        line(e, "%s = %s;", spell_use(e, scalar), value);
    else
        line(e, "const %s %s = %s;", spell_scalar_type(scalar), spell_name(e, scalar), value);
}

static void load_pack(Emitter *e, const Scalar *scalar, const Access *access) {
    Span span = emitter_find_span(e, scalar);
    if (!span.first)
        return;
    const char *buffer = spell_buffer(e, scalar->source, false, true);
    const char *address = spell_index(e, span.first),
               *mask = scalar->mask ? spell_use(e, scalar->mask) : "true";
    const char *name = spell_name(e, scalar);
    if (e->placements[scalar->id].is_staged)
        line(e, "const auto %s_pack = staged_pack(staged.%s, r, %s + (%s));", name, name, buffer,
             address);
    else
        line(e, "const auto %s_pack = load_pack<%d>(%s, %s, %s);", name, span.count, buffer,
             address, mask);
    if (access->after_load)
        access->after_load(e, scalar, buffer, span.first);
}

static void load_square(Emitter *e, const Scalar *scalar) {
    const Expr *first = emitter_turns_address(e, scalar);
    if (!first)
        return;
    int side = e->geometry.lanes;
    const char *name = spell_name(e, scalar),
               *buffer = spell_buffer(e, scalar->source, false, true);
    line(e, "Pack<%s, %d> %s_square[%d];", spell_stored_type(scalar->dtype), side, name, side);
    open_lanes(e, false);
    const char *address = spell_index(e, first),
               *mask = scalar->mask ? spell_use(e, scalar->mask) : "true";
    line(e, "%s_square[l] = load_pack<%d>(%s, %s, %s);", name, side, buffer, address, mask);
    line(e, "}");
}

void emit_start_of_squares(Emitter *e, const Segment *walk) {
    int side = e->geometry.lanes;
    EACH (scalar, walk->scalars)
        load_square(e, scalar);
    EACH (member, walk->stores)
        if (emitter_turns_store_address(e, member))
            line(e, "Pack<%s, %d> out%zu_square[%d];", spell_stored_type(member->node->dtype), side,
                 emitter_member_number(e, member), side);
}

void emit_end_of_squares(Emitter *e, const Segment *walk) {
    EACH (member, walk->stores) {
        const Expr *first = emitter_turns_store_address(e, member);
        if (!first)
            continue;
        const char *buffer = spell_buffer(e, member->node, true, true);
        open_lanes(e, false);
        line(e, "store_pack(%s, %s, out%zu_square[l]);", buffer, spell_index(e, first),
             emitter_member_number(e, member));
        line(e, "}");
    }
}

static const char *spell_guard(const Emitter *e, const Access *access) {
    return access->guard ? arena_format(e->ir->arena, "if (%s) ", access->guard) : "";
}

static bool stores_by_lane(const Member *member) {
    return by_lane(member->value) || (member->address->uses & USES_LANE);
}

size_t emitter_member_number(const Emitter *e, const Member *member) {
    size_t number = 0;
    while (e->body->members.at[number] != member)
        number++;
    return number;
}

static const char *spell_writer(const Emitter *e, const Node *node) {
    Op combiner = scatters(node) ? node->with.combiner : OP_COPY;
    if (combiner == OP_COPY || combiner == OP_ADD)
        return combiner == OP_COPY ? "put" : "add_atomically";
    return arena_format(e->ir->arena, "combine_atomically<%s>", spell_combiner(combiner));
}

void emit_store(Emitter *e, const Member *member, const Access *access) {
    if (member->is_term) {
        access->add_term(e, member, spell_use(e, member->value));
        return;
    }
    const char *value = spell_for_storing(e, member->value);
    if (emitter_turns_store_address(e, member)) {
        line(e, "put(out%zu_square[l], c, %s);", emitter_member_number(e, member), value);
        return;
    }
    if (emitter_store_address(e, member)) {
        line(e, "put(out%zu, l, %s);", emitter_member_number(e, member), value);
        return;
    }
    const char *buffer = spell_buffer(e, member->node, true, false);
    line(e, "%s%s(%s[%s], %s);", spell_guard(e, access), spell_writer(e, member->node), buffer,
         spell_index(e, member->address), value);
}

static void emit_lanes(Emitter *e, const Segment *segment, const Access *access) {
    bool any = segment->reductions.count;
    EACH (scalar, segment->scalars)
        any |= by_lane(scalar);
    EACH (member, segment->stores)
        any |= stores_by_lane(member);
    if (!any)
        return;
    if ((e->in_lanes = e->geometry.lanes > 1))
        open_lanes(e, e->rolls_lanes);
    EACH (scalar, segment->scalars)
        if (by_lane(scalar))
            emit_definition(e, scalar);
    EACH (reduction, segment->reductions) {
        const char *total = spell_use(e, reduction);
        line(e, "%s = %s::of(%s, %s);", total, spell_combiner(reduction->op), total,
             spell_use(e, reduction->operands[0]));
    }
    EACH (member, segment->stores)
        if (stores_by_lane(member))
            emit_store(e, member, access);
    if (e->in_lanes)
        line(e, "}");
    e->in_lanes = false;
}

void emit_work(Emitter *e, const Segment *segment, const Access *access) {
    EACH (scalar, segment->scalars) {
        if (!by_lane(scalar))
            emit_definition(e, scalar);
        else if (scalar->kind == SCALAR_LOAD && scalar->source != access->given)
            load_pack(e, scalar, access);
    }
    if (access->after_loads)
        access->after_loads(e, access->given);
    EACH (member, segment->stores)
        if (emitter_store_address(e, member))
            line(e, "Pack<%s, %d> out%zu;", spell_stored_type(member->node->dtype),
                 e->geometry.lanes, emitter_member_number(e, member));
    emit_lanes(e, segment, access);
    EACH (member, segment->stores) {
        const Expr *first = emitter_store_address(e, member);
        if (first) {
            const char *buffer = spell_buffer(e, member->node, true, true);
            line(e, "%s%s_pack(%s, %s, out%zu);", spell_guard(e, access),
                 scatters(member->node) ? "add" : "store", buffer, spell_index(e, first),
                 emitter_member_number(e, member));
        } else if (!stores_by_lane(member)) {
            emit_store(e, member, access);
        }
    }
}

static void for_each_lane(Emitter *e, const Scalar *scalar, const char *value) {
    if (by_lane(scalar))
        open_lanes(e, false);
    line(e, "%s = %s;", spell_use(e, scalar), value);
    if (by_lane(scalar))
        line(e, "}");
}

static void declare(Emitter *e, const Scalar *scalar) {
    line(e, "%s %s%s;", spell_scalar_type(scalar), spell_name(e, scalar),
         spell_subscripts(e, scalar, true));
}

void emit_declarations(Emitter *e, const Segment *segment) {
    EACH (scalar, segment->scalars)
        if (is_array(e, scalar))
            declare(e, scalar);
    EACH (total, segment->reductions) {
        Number identity = op_identity(total->op, total->dtype);
        declare(e, total);
        for_each_lane(e, total, spell_number(e->ir->arena, total->dtype, identity));
    }
}
