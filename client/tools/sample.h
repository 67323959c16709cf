/* Runs a program once, forward and backward, and prints what comes out. */
#pragma once

#include "client/lib/program/program.h"

/* The inputs are in the file `data`. If that is NULL they are made up, the same in every run, with
 * each symbol as near to `size` as its range allows. */
bool sample_run(Program *program, int64_t size, const char *data, Error *error);
