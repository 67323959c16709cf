/* A replayed forward spends most of the host's time allocating what it saves. So saved tensors that
 * are made one after another share an allocation. Backward frees them at about the same time. */
#pragma once

#include "client/lib/run/replay/segments.h"

/* Fills in the segment's `coalesced`, each of at most `most` bytes. It may fail the arena. */
void coalesce_saved(Arena *arena, const Executor *e, Segment *s, size_t most);
/* Gives those results their memory, if the host can part an allocation. */
void coalesce_allocate(Executor *e, const Segment *s);
