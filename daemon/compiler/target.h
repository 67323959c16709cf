/* What gcd can compile for, and the limits that schedules respect. */
#pragma once

#include "common/error.h"

typedef struct {
    int capability; /* 90 for sm_90 */
    int processors; /* of the architecture's largest card; steers only how work is spread */
    int threads_per_processor, threads_per_block;
    int registers_per_block; /* 32 bits each */
    int shared_bytes;        /* the most that a block can ask for */
    char name[16];
    bool emulated;
} Target;

/* NULL, with an error that lists the targets, if there is none of that name. */
const Target *target_named(const char *name, Error *error);
