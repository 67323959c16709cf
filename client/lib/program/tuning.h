/* Settling an artifact's choices. */
#pragma once

#include "client/lib/program/variant.h"

/* Gives `options` a pick for each of the offer's sites: the daemon's winner, where it has one. For
 * a graph's first variant each other choice is timed, which loads the offer's kernels. A later one
 * is asked for in the middle of a step. Returns the times, as text. Fails the arena. */
const char *tuning_pick(Arena *arena, Variant *offer, const VariantRequest *asked, Device *device,
                        Options *options);
