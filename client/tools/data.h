/* The file of gcd-run's --data: a run's tensors, one after another. docs/formats.md has its layout.
 * Both functions fail the arena on a mistake. */
#pragma once

#include "client/lib/host/host.h"

#define DATA_HEADER "gcd data 1\n"

typedef struct {
    Arena *arena;
    const char *at, *end;
} Data;

Data data_open(Arena *arena, const char *path);
/* Its memory is the arena's. */
Tensor data_next(Data *data);
