/* Takes a group through its schedule: accept, plan, emit. */
#include "daemon/compiler/schedule/choose.h"

#include "common/abilities.h"
#include "daemon/compiler/schedule/schedule.h"

enum { MOST_OVERLAPPED_POINTS = 1 << 17 };

typedef struct {
    const Schedule *schedule;
    const char *name;
} Choice;

#define X(schedule, name) {&(schedule), name},
static const Choice choices[] = {SCHEDULES(X)};
#undef X

static const Choice *choose(const Group *group, int most_lanes) {
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        if (choices[i].schedule->accepts(group, most_lanes))
            return &choices[i];
    COMPILER_BUG(group->body->f->ir->session, "no schedule accepts the kernel of node %%%d",
                 group->members.at[0]->id);
}

/* Lanes that make no wide access would only spread a warp's narrow ones apart. */
static bool keeps_its_lanes(const Emitter *e) {
    const Member *first = e->body->members.at[0];
    return (scatters(first->node) ? emitter_store_address(e, first) != NULL
                                  : emitter_has_packs(e)) &&
           session_applies(e->ir->session, PASS_VECTORIZE, e->group->members.at[0]->call);
}

/* A kernel that waits by itself loses its restricted pointers, which a short one does not miss. */
static bool should_overlap(const Emitter *e) {
    Session *session = e->ir->session;
    if (e->group->tiling || (e->group->anchor && e->group->anchor->op == OP_FLASH))
        return false;
    bool is_short = expr_mul(e->body->rows, e->body->length)->max <= MOST_OVERLAPPED_POINTS;
    return (is_short || group_has_matrix(e->group)) && session->target->capability >= 90 &&
           abilities_have(session->options->abilities, ABILITY_overlapping_launches) &&
           session_applies(session, PASS_OVERLAP, e->group->members.at[0]->call);
}

static Kernel *make_kernel(const Group *group, int most_lanes) {
    const Choice *choice = choose(group, most_lanes);
    Emitter *e = emitter_new(group, choice->schedule->plan(group, most_lanes));
    if (e->geometry.lanes > 1 && !keeps_its_lanes(e))
        return make_kernel(group, 1);
    e->kernel->overlaps = should_overlap(e);
    emit_start(e);
    if (!group_has_matrix(group))
        emit_wait(e);
    const Expr *blocks = choice->schedule->emit(e);
    return emitter_finish(e, choice->name, blocks);
}

Kernel *schedule_kernel(const Group *group) {
    const Fusion *f = group->body->f;
    EACH (member, group->members)
        if ((f->of[member->id].escapes || group->keeps_product || !ir_has_value(member)) &&
            !expr_is(ir_numel(f->ir, member), 0))
            return make_kernel(group, MAX_LANES);
    return NULL;
}

bool schedule_adopt(Body *body, Node *node) {
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        if (choices[i].schedule->adopt && choices[i].schedule->adopt(body, node))
            return true;
    return false;
}
