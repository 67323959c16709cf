/* One compile of a graph: the daemon's artifact for one set of launch conditions, checked, with its
 * kernels loaded on a device. */
#pragma once

#include "client/lib/device/device.h"
#include "client/lib/host/tensor.h"
#include "common/graph/graph.h"
#include "common/system/paths.h"

/* Where a call shows a symbol's value. */
typedef struct {
    enum { NOWHERE, IN_STRIDE, IN_SIZE, IN_SCALAR } kind; /* from the worst place to the best */
    size_t input, dim;
} Binding;

typedef enum { FORWARD, BACKWARD } Direction;

typedef struct Variant {
    struct Variant *_Atomic next;
    Arena arena;
    const Options *options;
    const Gcd__Compiled *compiled;
    const Artifact *artifact;
    const Plan *plans[2]; /* by direction */
    Binding *bindings[2]; /* by direction and symbol */
    LoadedKernel *kernels;
    size_t loaded;
    const char *times; /* of the choices that were settled for it, or NULL */
    double request_seconds, load_seconds;
} Variant;

/* What a call asks of a variant. */
typedef struct {
    Direction direction;
    const Tensor *inputs; /* NULL stands for aligned ones, in forward */
    bool wide;
    int64_t *bounds; /* as in Options; NULL for none */
} Needs;

typedef struct {
    const Paths *paths; /* of the daemon to ask */
    Graph *graph;
    Gcd__Compile__Cache cache;
    const Options *options;
    /* These are NULL for a graph's first variant. A later one meets the needs as well as the
     * options, and has the inputs and outputs of the first. */
    const Needs *needs;
    const Variant *first;
    Bytes stored; /* a Compiled that takes the place of the daemon's reply, if it has data */
} VariantRequest;

bool variant_load(Variant *variant, Device *device, Error *error);
void variant_free(Variant *variant, Device *device);
