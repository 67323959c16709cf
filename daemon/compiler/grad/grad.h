/* Reverse-mode differentiation, and the split into a forward and a backward program. */
#pragma once

#include "daemon/compiler/ir/ir.h"

/* NULL if the op passes no gradient on. */
Derivative *derivative_of(const Node *node);

/* Adds an input for the gradient of each differentiable output, and the nodes that lead from there
 * to the inputs' gradients. It removes all marks, also where nothing needs a gradient. */
void differentiate(Program *p);

/* Which nodes, by id, forward is to save. `late` marks those that only backward can compute. The
 * choice does not depend on which gradients arrive, so any backward suits any forward. */
bool *choose_saved(Program *p, const bool *late);

/* Moves the gradients' work to p->backward. */
void partition(Program *p);
