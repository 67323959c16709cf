/* From ATen calls to primitives. Mutation and aliasing end here: what comes out is pure values,
 * followed by one write for each mutated input. */
#pragma once

#include "daemon/compiler/ir/ir.h"

void lower(Ir *ir);
