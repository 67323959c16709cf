/* What a caller asks to have compiled, and what can be learned of it without a program. */
#pragma once

#include "client/lib/device/device.h"
#include "common/graph/graph.h"
#include "common/system/paths.h"

typedef struct {
    const char *text; /* the graph */
    size_t length;
    Device *device;
    Options options; /* its target is the device's, unless it names one */
    PathHints hints;
    bool is_trial;              /* it is to leave nothing in the cache */
    const Gcd__Kernels *stored; /* from an export, to take the daemon's place; or NULL */
} ProgramSpec;

/* With its graph parsed and valid, and the rest filled in from the environment. */
typedef struct {
    ParsedGraph source;
    Options options;
    Gcd__Compile__Cache cache;
    Paths paths; /* not looked for if there are stored kernels */
} CheckedSpec;

/* The result points into both the arena and the spec's options. */
bool spec_check(Arena *arena, const ProgramSpec *spec, CheckedSpec *checked, Error *error);
/* Asks for a dump, an inspection or a plan, none of which needs a kernel. Fails the arena. */
const Reply *spec_dry_run(Arena *arena, const ProgramSpec *spec, Gcd__Request__KindCase kind);
/* The daemon names a call by its position, and people know it by its line. */
void spec_add_line(const ParsedGraph *source, Error *error);
