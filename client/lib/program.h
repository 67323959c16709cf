/* A graph, compiled for one device. It holds a variant for each set of launch conditions that its
 * calls have needed, and asks the daemon for another when none fits. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "client/lib/host.h"
#include "common/graph.h"
#include "common/places.h"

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
    double request_seconds, load_seconds;
} Variant;

typedef struct gcd_program {
    Arena arena;
    Places places;
    Device *device; /* NULL if it was only compiled */
    ParsedGraph source;
    Gcd__Compile__Cache cache;
    Variant *first;
    pthread_mutex_t lock; /* over adding a variant, and over the last failure to */
    Error failure;
    double retry_at;
    struct Replayer *replayer; /* these two are for gcd.h's runs */
    bool *is_static[2];        /* by direction */
} Program;

typedef struct {
    const char *text; /* the graph */
    size_t length;
    Device *device;
    Options options; /* its target is the device's, unless it names one */
    PlaceHints hints;
    bool is_trial; /* it is to leave nothing in the cache */
} ProgramSpec;

Program *program_new(const ProgramSpec *spec, Error *error);
/* For one that was only compiled. */
bool program_load(Program *program, Device *device, Error *error);
void program_free(Program *program);
/* Asks for a dump, an inspection or a plan, none of which needs a kernel. Fails the arena. */
const Reply *program_draft(Arena *arena, const ProgramSpec *spec, Gcd__Request__KindCase kind);

/* What a call asks of a variant. */
typedef struct {
    Direction direction;
    const Tensor *inputs;
    bool wide;
} Needs;

/* The variant after `last`. If there is none, one is compiled that also meets these needs. */
Variant *program_next_variant(Program *program, Variant *last, const Needs *needs, Error *error);

/* One run of a plan. Backward releases each input that has a handle once it is done with it, and
 * clears the handle. Each FRESH output's memory becomes the caller's to release. */
typedef struct {
    Direction direction;
    Tensor *inputs;
    size_t input_count;
    Tensor *outputs;
    struct Replayer *replayer; /* NULL for no CUDA graphs */
    const bool *is_static;     /* for each input: whether it is a weight, and so expected to stay */
    const Plan *plan;          /* the one that ran */
    bool began;                /* after a failure: whether any step ran */
    bool gave_up;              /* whether this is the call at which the replayer did */
} Invocation;

bool program_run(Program *program, Host *host, Invocation *call, Error *error);
/* Moves what a forward run saved to the front of backward's inputs. */
void program_take_saved(const Program *program, const Invocation *forward, Tensor *inputs);

/* NULL for the backward of a graph that has none. Its numbers of inputs and outputs are those of
 * every variant. */
static inline const Plan *program_plan(const Program *program, Direction direction) {
    return program->first->plans[direction];
}

static inline size_t program_saved(const Program *program) {
    return program->first->artifact->saved;
}
