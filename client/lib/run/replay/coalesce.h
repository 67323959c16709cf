/* A replayed forward may save hundreds of tensors. Those that are made one after another share an
 * allocation, since backward frees them at about the same time. */
#pragma once

#include "client/lib/run/replay/segments.h"

/* Fills in the segment's `coalesced`, each of at most `most` bytes. It may fail the arena. */
void coalesce_saved(Arena *arena, const Executor *e, Segment *s, size_t most);
/* Gives those results their memory, if the host can part an allocation. */
void coalesce_allocate(Executor *e, const Segment *s);
