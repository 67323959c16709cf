/* A graph, compiled for one device. It holds a variant for each set of launch conditions that its
 * calls have needed, and asks the daemon for another when none fits. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "client/lib/host/host.h"
#include "client/lib/program/spec.h"
#include "client/lib/program/variant.h"

typedef struct gcd_program {
    Arena arena;
    Paths paths;
    Device *device; /* NULL if it was only compiled */
    ParsedGraph source;
    Gcd__Compile__Cache cache;
    Variant *first;
    bool is_stored;       /* its variants came from an export, and it has no paths */
    pthread_mutex_t lock; /* over the last failure to add a variant */
    Error failure;
    double retry_at;
    struct Replayer *replayer; /* these two are for gcd.h's runs */
    bool *is_static[2];        /* by direction */
} Program;

Program *program_new(const ProgramSpec *spec, Error *error);
/* For one that was only compiled. */
bool program_load(Program *program, Device *device, Error *error);
void program_free(Program *program);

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
