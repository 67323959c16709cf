/* What lies behind a gcd_model. */
#pragma once

#include "client/lib/api/api.h"
#include "client/lib/export/manifest.h"
#include "client/lib/program/program.h"

typedef struct {
    gcd_tensor tensor;
    size_t bytes;
    void *initial; /* of state: its exported value, on the CPU. NULL if no graph writes to it */
} Weight;

typedef struct {
    Program *program;
    LIST(Weight *) weights;
} ModelGraph;

struct gcd_model {
    Folder folder; /* its arena is the model's too */
    Device *device;
    Manifest manifest;
    LIST(ModelGraph *) graphs; /* as in the manifest */
    LIST(Weight *) weights;
};

/* Whether a run may write to this one of the caller's inputs. */
bool model_writes_input(const gcd_model *model, size_t position);
