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

typedef struct Variant {
    struct Variant *_Atomic next;
    Arena arena;
    const Options *options;
    const Gcd__Compiled *compiled;
    const Artifact *artifact;
    Binding *bindings; /* by symbol */
    LoadedKernel *kernels;
    size_t loaded;
    double request_seconds, load_seconds;
} Variant;

typedef struct gcd_program {
    Arena arena;
    Places places;
    Device *device; /* NULL if it was only compiled */
    ParsedGraph source;
    Variant *first;
    pthread_mutex_t lock; /* over adding a variant */
} Program;

typedef struct {
    const char *text; /* the graph */
    size_t length;
    Device *device;
    Options options; /* its target is the device's, unless it names one */
    PlaceHints hints;
} ProgramSpec;

Program *program_new(const ProgramSpec *spec, Error *error);
void program_free(Program *program);
/* The graph after each of the compiler's stages. Fails the arena. */
const char *program_dump(Arena *arena, const ProgramSpec *spec);
/* The variant after `last`, which is compiled now if there is none: one that also allows these
 * unaligned inputs and, with `wide`, large sizes. */
Variant *program_next_variant(Program *program, Variant *last, const bool *unaligned, bool wide,
                              Error *error);

/* Each FRESH output's memory becomes the caller's to release. If it fails, `began` says whether any
 * step ran; otherwise nothing has changed. */
bool program_run(Program *program, Host *host, const Tensor *inputs, size_t input_count,
                 Tensor *outputs, bool *began, Error *error);

static inline const Plan *program_plan(const Program *program) {
    return program->first->artifact->forward;
}
