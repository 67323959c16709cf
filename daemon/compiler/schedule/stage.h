/* The part of the row schedule for a row that is too long for registers, and that several phases
 * read. The row is *staged*: copied to shared memory, all at once. Each thread copies just the
 * packs that it will read, so it waits for no other. */
#pragma once

#include "daemon/compiler/schedule/schedule.h"

/* Chooses what to stage, if anything, and then the size of a block. */
void stage_plan(Emitter *e);
/* Copies what this walk is the first to read. */
void stage_before_walk(Emitter *e, const Segment *walk);
