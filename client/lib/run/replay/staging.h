/* Choosing between a copy at each call and another recording, when a segment's ports have moved. */
#pragma once

#include "client/lib/run/replay/recording.h"

/* Gives stages to ports that have moved since `last`: to small ones, as long as the copies are few
 * beside the launches. If `is_last_resort` they may cost as much, and results may be large. Returns
 * a port that is left without, or NULL. */
const Port *staging_add(const Executor *e, Segment *s, const Recording *last, bool is_last_resort);
/* Whether so many ports have moved that more recordings are cheaper than their copies. */
bool staging_is_costly(const Executor *e, const Segment *s, const Recording *last);
void staging_free(Segment *s);
