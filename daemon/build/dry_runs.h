/* Requests that run the compiler but not NVRTC, and leave the cache alone: a dump of each stage, an
 * inspection, or the plan for a client that does not wait for its kernels. */
#pragma once

#include "daemon/server/connection.h"

/* Answers the connection later, or fails its arena now. */
void dry_run_start(Connection *connection);
