/* How gcd-run prints a tensor that lies in the CPU's memory. */
#pragma once

#include "client/lib/host/tensor.h"

/* Its type, its first elements and their sum, as one line. */
void show_values(Arena *arena, const Tensor *t, const void *data);
/* The values that were expected of it, and how far it is from them. Fails the arena if their sizes
 * differ. */
void show_difference(Arena *arena, const Tensor *t, const void *data, const Tensor *expected);
