/* The compiler: a graph in, a plan and CUDA sources out. It knows nothing of sockets, the cache or
 * NVRTC, keeps no state between calls, and fails the arena on any error. */
#pragma once

#include "common/text.h"
#include "common/wire.h"

typedef struct {
    Artifact *artifact;
    const char **sources; /* one for each of the artifact's kernels */
} Compilation;

/* The graph must have passed graph_validate(). */
Compilation compile(Arena *arena, const Graph *graph, const Options *options);
/* Compiles only to say how. `dump`, unless NULL, gets the graph after each stage. */
Gcd__Inspection *compiler_inspect(Arena *arena, const Graph *graph, const Options *options,
                                  Text *dump);
/* A line for each op that has a rule: its name, and "compile" or "library". */
void compiler_list_ops(Text *text, bool with_flags);
