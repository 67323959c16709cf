/* Watches a compile: times each stage, and keeps what it made. Every function takes NULL for no
 * observer, and then does nothing. */
#pragma once

#include "daemon/compiler/plan/plan.h"

typedef struct Observer {
    Arena *arena;
    Gcd__Inspection *inspection;
    Text *dump;   /* NULL if the texts are not wanted */
    double since; /* when the last stage had been noted */
} Observer;

void observe_graph(Observer *observer, const Graph *graph);
void observe_stage(Observer *observer, const Ir *ir, const char *stage);
void observe_fusion(Observer *observer, const Fusion *f);
/* After the fusion has been planned, and its kernels have names. */
void observe_work(Observer *observer, const Fusion *f);
void observe_artifact(Observer *observer, const Assembly *assembly);
