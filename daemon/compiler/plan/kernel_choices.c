/* How much of a kernel's work each thread takes, where memory bounds the kernel. */
#include <inttypes.h>
#include <string.h>

#include "daemon/compiler/fuse/body.h"
#include "daemon/compiler/plan/choices.h"

enum { LEAST_POINTS = 1 << 20 }; /* with fewer, the launch is most of the time */

static const struct {
    int doublings;
    const char *name;
} shares[] = {
    {0, "the usual work for each thread"},
    {-1, "half the work for each thread"},
    {1, "twice the work for each thread"},
    {2, "four times the work for each thread"},
};

/* A trial could give no sound indices, and has no input to write to. */
static bool can_be_tried(const Group *group) {
    if (!group_is_kernel(group) || group_has_matrix(group) || group->follows_product ||
        expr_mul(group->body->rows, group->body->length)->min < LEAST_POINTS)
        return false;
    EACH (member, group->members)
        if (scatters(member) || member->op == OP_WRITE)
            return false;
    return !body_takes_indices(group->body);
}

static bool is_offered(const Ir *ir, const Offer *offer, const Kernel *kernel) {
    const char *source = kernel_source(ir->arena, kernel, 0);
    EACH (step, offer->trial)
        if (!strcmp(source, kernel_source(ir->arena, step->kernels.at[0], 0)))
            return true;
    return false;
}

static int choose_doublings(const Fusion *f, Assembly *assembly, const Group *group) {
    Ir *ir = f->ir;
    Offer offer = offer_new(ir, NULL, "");
    int offered[COUNT_OF(shares)];
    for (size_t i = 0; i < COUNT_OF(shares); i++) {
        Group *own = arena_copy(ir->arena, group, sizeof *own);
        offered[offer.trial.count] = own->doublings = shares[i].doublings;
        Batch *step = offer_make_step(ir, own);
        if (step->kernels.count && !is_offered(ir, &offer, step->kernels.at[0]))
            offer_add(ir, &offer, shares[i].name, step, NULL);
    }
    if (offer.trial.count < 2)
        return 0;
    offer.choice->subject = arena_format(ir->arena, "%s, over %" PRId64 " x %" PRId64,
                                         offer.trial.at[0]->kernels.at[0]->name,
                                         group->body->rows->min, group->body->length->min);
    return offered[offer_settle(f, assembly, offer)];
}

void choose_shares(const Fusion *f, Assembly *assembly) {
    EACH (group, f->groups)
        if (choices_are_tuned(f->ir) && can_be_tried(group))
            group->doublings = choose_doublings(f, assembly, group);
}
