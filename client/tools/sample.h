/* Running a program on made-up inputs, and printing what comes out. */
#pragma once

#include "client/lib/program.h"

/* Floats are spread over -1 .. 1, and integers are 0 or 1. They are the same in every run. Each
 * symbol is as near to `size` as its range allows. */
bool sample_run(Program *program, int64_t size, Error *error);
