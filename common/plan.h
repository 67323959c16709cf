/* Plans: as people read them, and the rules that make one safe to walk. */
#pragma once

#include "common/text.h"
#include "common/wire.h"

void plan_print(Text *text, const Artifact *artifact);
const char *plan_library_name(Gcd__Library__Op op);
/* Fails the arena unless every reference is in range, and every buffer is filled before it is used
 * and released exactly once. */
void plan_validate(Arena *arena, const Artifact *artifact);
