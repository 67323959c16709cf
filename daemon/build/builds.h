/* Compiling a graph that is not in the cache. Each function answers the connection later, or fails
 * its arena now. */
#pragma once

#include "daemon/server/connection.h"

void build_start(Connection *connection, bool was_damaged);
/* Waits for a compile of the same key. False if none is in flight. */
bool build_join(Connection *connection);
