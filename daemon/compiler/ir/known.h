/* What can be told of an element without running the graph. Models make masks out of positions, in
 * many ways, and this sees through them. */
#pragma once

#include "daemon/compiler/ir/ir.h"

/* With neither expression, nothing is known. A constant integer has both. */
typedef struct {
    const Expr *integer; /* its value */
    const Expr *test;    /* it is `yes` where this is 0 or more, and `no` elsewhere */
    double yes, no;
} Known;

/* The index may have variables. */
Known known_at(Ir *ir, const Node *node, const Dims *index);
bool known_is_constant(Known known);
/* Whether it depends on that test alone. If so, `known` is put in terms of it. */
bool known_by_test(Known *known, const Expr *test);
/* A new variable for each dimension. */
Dims known_any_index(const Node *node);
