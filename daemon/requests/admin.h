/* What gcd-stat and gcd-ctl ask for. It may read the whole cache or write to it, so it is done on a
 * thread of its own. */
#pragma once

#include "daemon/server/connection.h"

/* Fails the arena unless the request is one of these, and its sender may make it. */
void admin_admit(Connection *connection);
/* The arena passes to another thread, so this must not be called under its arena_try(). */
void admin_take(Connection *connection);
