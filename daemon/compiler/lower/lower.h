/* From ATen calls to primitives. Mutation and aliasing end here: what comes out is pure values,
 * followed by one write for each mutated input. */
#pragma once

#include "daemon/compiler/ir/ir.h"

void lower(Program *p);
/* The names of the ops that have a rule, one on each line. */
void lower_list_ops(Text *text);
