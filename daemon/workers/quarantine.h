/* Keys of the graphs and kernels that have crashed or hung a compiler. They are refused for a day,
 * so that a client's retries cannot keep the daemon down. Each is an empty file, since that is all
 * that a dying process can be trusted to write. Any thread may call these.
 *
 * The cause may have been a low limit or a short deadline, and not the key. So a file binds only
 * the daemons that have the ceilings of the one that wrote it. */
#pragma once

#include "common/system/ceilings.h"
#include "common/system/paths.h"
#include "daemon/cache/key.h"

/* Once, before any thread starts. It takes over the signals of a crash. */
void quarantine_set_up(const Paths *paths, const Ceilings *ceilings);

/* Until it is called with NULL, a crash of this thread puts the key in quarantine. */
void quarantine_suspect(const Key *key);
/* For a task that is past the deadline. Sets the error for its waiters. */
void quarantine_overdue(const Key *key, double deadline, Error *error);
bool quarantine_holds(const Key *key);
/* Fails the arena if the key is in quarantine. */
void quarantine_check(Arena *arena, const Key *key);

size_t quarantine_count(void);
/* Of the keys that start with `prefix`. Returns how many there were. */
size_t quarantine_lift(const char *prefix);
