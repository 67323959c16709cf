/* Gives each scalar to the first segment that needs it. A later segment finds it in a register if
 * the row is kept on chip, and otherwise loads and computes it again. */
#include "daemon/compiler/emit/emitter.h"

static bool is_worth_a_register(const Scalar *scalar) {
    return scalar->kind == SCALAR_LOAD || scalar->kind == SCALAR_OP;
}

static void demand(Emitter *e, Scalar *scalar, Segment *segment) {
    Placement *placement = &e->placements[scalar->id];
    if (scalar->kind == SCALAR_CONSTANT || scalar->kind == SCALAR_VARIABLE ||
        scalar->kind == SCALAR_REDUCE || placement->segment == segment)
        return;
    bool per_row = !(scalar->uses & USES_STEP);
    if (per_row && segment->before && !placement->segment)
        demand(e, scalar, segment->before);
    if (placement->segment && (per_row || (e->geometry.chunks && is_worth_a_register(scalar)))) {
        placement->kept = true;
        return;
    }
    placement->segment = segment;
    EACH (need, scalar->needs)
        demand(e, need, segment);
    PUSH(e->ir->arena, segment->scalars, scalar);
}

static void find_reductions(Emitter *e, Scalar *scalar, bool *seen) {
    if (seen[scalar->id])
        return;
    seen[scalar->id] = true;
    EACH (need, scalar->needs)
        find_reductions(e, need, seen);
    if (scalar->kind == SCALAR_REDUCE)
        PUSH(e->ir->arena, e->phases.at[scalar->phase - 1]->walk.reductions, scalar);
}

static void demand_all(Emitter *e, Segment *segment) {
    EACH (reduction, segment->reductions)
        demand(e, reduction->operands[0], segment);
    EACH (member, segment->stores) {
        demand(e, member->value, segment);
        EACH (atom, member->address_needs)
            demand(e, atom, segment);
    }
}

void emitter_plan_phases(Emitter *e) {
    Arena *arena = e->ir->arena;
    Body *body = e->body;
    EACH (member, body->members) {
        while (e->phases.count <= (size_t)member->value->phase) {
            Phase *phase = NEW(arena, Phase);
            phase->walk.before = &phase->once;
            PUSH(arena, e->phases, phase);
        }
    }
    e->placements = NEW_ARRAY(arena, Placement, body->scalars.count);
    bool *seen = NEW_ARRAY(arena, bool, body->scalars.count);
    EACH (member, body->members) {
        if (!body->f->of[member->node->id].escapes)
            continue;
        find_reductions(e, member->value, seen);
        Phase *phase = e->phases.at[member->value->phase];
        Segment *segment =
            member->per_point || e->geometry.walks_rows ? &phase->walk : &phase->once;
        PUSH(arena, segment->stores, member);
    }
    EACH (phase, e->phases) {
        demand_all(e, &phase->once);
        demand_all(e, &phase->walk);
    }
}
