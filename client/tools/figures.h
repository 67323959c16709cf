/* The daemon's figures, for people, as JSON and for Prometheus. All print to standard output. */
#pragma once

#include <jansson.h>

#include "common/wire.h"

void figures_print(Arena *arena, const Gcd__Stats *stats);
/* NULL if memory is short. */
json_t *figures_json(const Gcd__Stats *stats);
void figures_print_prometheus(const Gcd__Stats *stats);
