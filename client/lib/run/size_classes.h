/* A dynamic graph has other kernels for a few tokens than for many. A call in which the plan's
 * `few_extents` are small gets a variant whose symbols are bounded by the next powers of two. */
#pragma once

#include "client/lib/program/variant.h"

/* By symbol, as in Options; NULL if the call needs no bounds. `values` are of the plan's sizes. */
int64_t *size_classes_of(Arena *arena, const Plan *plan, const int64_t *values);
bool size_classes_match(const Variant *variant, const int64_t *bounds);
