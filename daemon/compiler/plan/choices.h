/* Work that can be done in several ways. By default a cost model says which. Under tuning the
 * artifact lists the alternatives, with a trial in which to time them, and a second request names
 * the winners. */
#pragma once

#include "daemon/compiler/plan/plan.h"

/* A choice in the making. Its first alternative is the default's. */
typedef struct {
    Gcd__Choice *choice;
    Batches trial;
    const char *facts; /* what the times depend on, besides the subject and the kernels' sources */
} Offer;

bool choices_are_tuned(const Ir *ir);
/* The winner's position among `count` alternatives, in a request that has picks. */
size_t choices_take_pick(const Ir *ir, Assembly *assembly, size_t count);
Offer offer_new(Ir *ir, const char *subject, const char *facts);
/* Emits the group's kernel, if it is one. */
Batch *offer_make_step(Ir *ir, Group *group);
/* `then` may be NULL. */
void offer_add(Ir *ir, Offer *offer, const char *name, Batch *step, Batch *then);
/* Returns the position of the alternative to use. */
size_t offer_settle(const Fusion *f, Assembly *assembly, Offer offer);
