/* The daemon's figures, for people, as JSON and for Prometheus. All print to standard output. */
#pragma once

#include <jansson.h>

#include "common/wire.h"

void figures_print(Arena *arena, const Gcd__Stats *stats);
/* NULL if memory is short. */
json_t *figures_json(Arena *arena, const Gcd__Stats *stats);
/* For JSON, which holds nothing else: each byte that is not UTF-8 becomes U+FFFD. */
const char *figures_utf8(Arena *arena, const char *bytes);
void figures_print_prometheus(const Gcd__Stats *stats);
