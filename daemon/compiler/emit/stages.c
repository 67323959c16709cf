/* Gives each scalar to the first stage that needs it. A later stage finds it in a register if the
 * row is kept on chip, and otherwise loads and computes it again. */
#include "daemon/compiler/emit/emitter.h"

/* `along` runs over the elements of a pack, and has the flag `uses`. */
static const Expr *find_pack(const Emitter *e, const Node *node, const Expr *address,
                             const Scalar *mask, const Expr *along, unsigned uses) {
    int before = e->p->is_backward ? (int)e->p->job->graph->n_inputs : 0;
    bool is_input = node->op == OP_INPUT || node->op == OP_WRITE;
    if (expr_is(along, 0) || (mask && (mask->uses & uses)) ||
        (is_input && !job_input_is_aligned(e->p->job, before + node->with.position)))
        return NULL;
    const Expr *first = expr_sub(address, along);
    return !(first->uses & uses) && expr_is_multiple(first, along->max + 1) ? first : NULL;
}

const Expr *emitter_pack_address(const Emitter *e, const Node *node, const Expr *address,
                                 const Scalar *mask) {
    return find_pack(e, node, address, mask, e->lane, USES_LANE);
}

const Expr *emitter_turns_address(const Emitter *e, const Scalar *load) {
    bool is_square = load->kind == SCALAR_LOAD && (load->uses & USES_LANE) &&
                     !emitter_pack_address(e, load->source, load->index, load->mask);
    return is_square ? find_pack(e, load->source, load->index, load->mask, e->turn, USES_STEP)
                     : NULL;
}

static bool is_worth_a_register(const Scalar *scalar) {
    return scalar->kind == SCALAR_LOAD || scalar->kind == SCALAR_OP;
}

static void demand(Emitter *e, Scalar *scalar, Stage *stage) {
    Placement *placement = &e->placements[scalar->id];
    if (scalar->kind == SCALAR_CONSTANT || scalar->kind == SCALAR_VARIABLE ||
        scalar->kind == SCALAR_REDUCE || placement->stage == stage)
        return;
    bool per_row = !(scalar->uses & USES_STEP);
    if (per_row && stage->walks && !placement->stage)
        demand(e, scalar, stage - 1);
    if (placement->stage && (per_row || (e->schedule.chunks && is_worth_a_register(scalar)))) {
        placement->kept = true;
        return;
    }
    placement->stage = stage;
    EACH (need, scalar->needs)
        demand(e, need, stage);
    PUSH(e->p->arena, stage->scalars, scalar);
}

static void demand_address(Emitter *e, const Expr *address, Stage *stage) {
    for (int i = 0; i < address->count; i++)
        for (int k = 0; k < address->terms[i].product->degree; k++)
            demand(e, body_atom(e->body, address->terms[i].product->atoms[k]), stage);
}

static void find_reductions(Emitter *e, Scalar *scalar, bool *seen) {
    if (seen[scalar->id])
        return;
    seen[scalar->id] = true;
    EACH (need, scalar->needs)
        find_reductions(e, need, seen);
    if (scalar->kind == SCALAR_REDUCE)
        PUSH(e->p->arena, e->stages[2 * scalar->phase - 1].reductions, scalar);
}

static void name_atoms(Body *body, const Expr *address) {
    for (int i = 0; i < address->count; i++)
        for (int k = 0; k < address->terms[i].product->degree; k++)
            body_atom(body, address->terms[i].product->atoms[k]);
}

void emitter_plan_stages(Emitter *e) {
    Arena *arena = e->p->arena;
    Body *body = e->body;
    EACH (member, body->members) {
        name_atoms(body, member->address);
        if (2 * member->value->phase + 2 > e->stage_count)
            e->stage_count = 2 * member->value->phase + 2;
    }
    e->stages = NEW_ARRAY(arena, Stage, e->stage_count);
    e->placements = NEW_ARRAY(arena, Placement, body->scalars.count);
    bool *seen = NEW_ARRAY(arena, bool, body->scalars.count);
    EACH (member, body->members) {
        if (!body->f->of[member->node->id].escapes)
            continue;
        find_reductions(e, member->value, seen);
        bool walks = member->per_point || e->schedule.kind == SCHEDULE_TILE;
        PUSH(arena, e->stages[2 * member->value->phase + walks].stores, member);
    }
    for (int i = 0; i < e->stage_count; i++) {
        Stage *stage = &e->stages[i];
        stage->walks = i % 2;
        EACH (reduction, stage->reductions)
            demand(e, reduction->operands[0], stage);
        EACH (member, stage->stores) {
            demand(e, member->value, stage);
            demand_address(e, member->address, stage);
        }
    }
}
