/* What a call must be like for a variant to be right. */
#pragma once

#include "client/lib/program.h"

typedef struct {
    const Variant *variant;
    int64_t *symbols, *values; /* of the plan's symbols and expressions */
} Fit;

/* Finds or compiles the variant for these inputs. Fails the arena if they do not have the graph's
 * types, or if one that is mutated overlaps another. */
Fit conditions_fit(Arena *arena, Program *program, const Tensor *inputs, size_t count);
