/* What kind of file system a path is on. */
#pragma once

#include <stdbool.h>

/* Whether other machines may use it too. SQLite's write-ahead log needs shared memory, which they
 * would not share. The directory need not exist yet. */
bool mounts_is_network(const char *dir);
