/* Reverse-mode differentiation, and the split into forward and backward. */
#pragma once

#include "daemon/compiler/fuse/fusion.h"

/* NULL if the op passes no gradient on. */
Derivative *derivative_of(const Node *node);

/* backwards.c */

typedef struct {
    Ir *ir;
    size_t count;            /* of the nodes when it was made */
    const Backward **owners; /* by id */
    Node **twins;            /* by id: its repetition, or else itself */
} Backwards;

Backwards backwards_find(Ir *ir);
/* By operand, the gradient that each source gets from those that have arrived, or NULL. */
Node **backwards_run(Backwards *b, const Node *outgoing);
/* Whether the node is only part of a pattern. */
bool backwards_own(const Backwards *b, const Node *node);

/* By id, whether a node changes with an input that requires a gradient. */
bool *differentiate_find_active(const Ir *ir);
/* The gradient of x, if that of y is g. There are only pointwise nodes between them. */
Node *differentiate_through(Ir *ir, const Node *y, Node *g, const Node *x);
/* Adds an input for the gradient of each differentiable output, and the nodes that lead from there
 * to the inputs' gradients. It removes all marks but AFTER, also where nothing needs a gradient. */
void differentiate(Ir *ir);

/* Takes a copy of forward through the final stages and fusion. */
typedef Fusion *Rehearsal(Ir *copy);

/* Which nodes, by id, forward is to save. `late` marks those that only backward can compute. The
 * choice does not depend on which gradients arrive, so any backward suits any forward. */
bool *choose_saved(Ir *ir, const bool *late, Rehearsal *rehearse);

/* Moves the gradients' work to ir->backward. */
void partition(Ir *ir, Rehearsal *rehearse);
