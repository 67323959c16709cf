/* GCD_DUMP: a folder for each graph, with a file for each section of the daemon's dump. */
#pragma once

#include "common/places.h"
#include "common/wire.h"

/* `request` is the one that was compiled. A failure is only a warning. */
void dump_if_asked(const Places *places, const Request *request, const char *key);
