/* What a call's inputs must satisfy, and the choice of the variant that they do. */
#pragma once

#include "client/lib/program/program.h"

typedef struct {
    const Variant *variant;
    const Plan *plan;
    int64_t *symbols, *values; /* `values` has those of the plan's expressions */
} Fit;

/* Fails the arena if no variant can take these inputs. The host, if it can, copies those of
 * backward's inputs that have other strides. */
Fit conditions_fit(Arena *arena, Program *program, Host *host, Invocation *call);
