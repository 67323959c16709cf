/* GCD_DUMP: a folder for each graph, with a file for each section of the daemon's dump. */
#pragma once

#include "common/system/paths.h"
#include "common/wire.h"

/* `request` is the one that was compiled. A failure is only a warning, but an interruption fails
 * the arena. */
void dump_if_asked(Arena *arena, const Paths *paths, const Request *request, const char *key);
