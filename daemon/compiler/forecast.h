/* Refuses a graph that cannot be compiled within the arena's limit, before it has used much of it.
 */
#pragma once

#include "daemon/compiler/ir/ir.h"

/* To be called after each call is lowered. The forecast errs low, so a graph that is
 * only a little too large still meets the limit itself. */
void forecast_memory(const Ir *ir);
