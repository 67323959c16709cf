/* Indices that are known to name each row equally often, as those of a router do. The gradient of
 * indexing by them needs no atomic additions. */
#pragma once

#include "daemon/compiler/ir/ir.h"

/* Marks a vector that has each of its own positions once. */
Node *permutation_mark(Ir *ir, Node *positions);
/* The node may be NULL. */
bool permutation_is(const Node *node);
/* `rows` are x's by `index`. They get the better gradient if the index is a permutation, or its
 * quotient by the number of times that it then names each row. */
Node *permutation_derive(Ir *ir, Node *rows, Node *x, Node *index);
