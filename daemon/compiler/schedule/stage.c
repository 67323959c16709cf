#include "daemon/compiler/schedule/stage.h"

#include "common/abilities.h"

enum {
    BYTES_PER_THREAD = 256,
    LEAST_THREADS = 256,
    LEAST_PACK_BYTES = 4,
    ALIGNING_BYTES = 1024, /* that dynamic_shared() needs */
    DECLARED_BYTES = 1024, /* more than the reductions take */
};

static int pack_bytes(const Emitter *e, const Scalar *load) {
    return e->geometry.lanes * dtype_info(load->dtype)->bytes;
}

static const Segment *first_walk_with(const Emitter *e, const Scalar *load) {
    EACH (phase, e->phases)
        EACH (scalar, phase->walk.scalars)
            if (scalar == load)
                return &phase->walk;
    return NULL;
}

/* What many rows share, such as a norm's weight, is in the cache anyway. */
static bool is_worth_staging(const Emitter *e, const Scalar *load) {
    if (load->kind != SCALAR_LOAD || load->mask || !(load->uses & USES_STEP) ||
        pack_bytes(e, load) < LEAST_PACK_BYTES ||
        !emitter_pack_address(e, load->source, load->index, NULL))
        return false;
    EACH (need, load->needs)
        if (need->kind != SCALAR_VARIABLE && (need->uses & USES_STEP))
            return false;
    int64_t points = expr_hint(expr_mul(e->body->rows, e->body->length));
    return first_walk_with(e, load) != e->placements[load->id].segment &&
           expr_hint(ir_numel(e->ir, load->source)) > points / 2;
}

void stage_plan(Emitter *e) {
    Geometry *g = &e->geometry;
    const Target *target = e->ir->session->target;
    if (g->chunks || !expr_is_constant(g->steps) || g->across > 1 ||
        !abilities_have(e->ir->session->options->abilities, ABILITY_tiles))
        return;
    int64_t step_bytes = 0, steps = g->steps->min;
    LIST(Scalar *) loads = {0};
    EACH (load, e->body->scalars) {
        if (is_worth_staging(e, load)) {
            PUSH(e->ir->arena, loads, load);
            step_bytes += pack_bytes(e, load);
        }
    }
    if (!step_bytes)
        return;
    /* Such a block has its processor to itself, which pays only if most of the row fits. */
    int64_t room = target->shared_bytes - ALIGNING_BYTES - DECLARED_BYTES;
    int64_t fitting = room / step_bytes / WARP * WARP;
    if (3 * fitting < 2 * steps)
        return;
    int64_t wanted = (steps + WARP - 1) / WARP * WARP; /* so that no array needs padding after it */
    int staged = (int)(wanted < fitting ? wanted : fitting);
    int bytes = (int)(staged * step_bytes);
    if (expr_hint(g->rows) > target->processors) {
        int most = target->threads_per_block;
        int along = schedule_power_of_two(bytes / BYTES_PER_THREAD, LEAST_THREADS, most);
        g->along = schedule_scale(along, -e->group->doublings, LEAST_THREADS, most);
    }
    line(e, "struct Staged {");
    EACH (load, loads) {
        e->placements[load->id].is_staged = true;
        line(e, "Pack<%s, %d> %s[%d];", spell_stored_type(load->dtype), g->lanes,
             spell_name(e, load), staged);
    }
    line(e, "};");
    e->kernel->headers[0] = "stage.cuh";
    e->kernel->shared_bytes = bytes + ALIGNING_BYTES;
    line(e, "Staged &staged = dynamic_shared<Staged, %d>();", e->kernel->shared_bytes);
}

void stage_before_walk(Emitter *e, const Segment *walk) {
    const Geometry *g = &e->geometry;
    bool copies = false;
    EACH (load, walk->scalars) {
        if (!e->placements[load->id].is_staged || first_walk_with(e, load) != walk)
            continue;
        const char *buffer = spell_buffer(e, load->source, false, true);
        const Expr *first = emitter_pack_address(e, load->source, load->index, NULL);
        line(e, "UNROLLED_BY(4) for (index r = t; r < %s; r += %d) {", spell_index(e, g->steps),
             g->along);
        line(e, "stage_pack(staged.%s, r, %s + (%s));", spell_name(e, load), buffer,
             spell_index(e, first));
        line(e, "}");
        copies = true;
    }
    if (copies)
        line(e, "wait_for_own_copies();");
}
