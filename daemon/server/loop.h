/* The daemon's event loop: its start, its housekeeping and its end. */
#pragma once

#include "daemon/server/server.h"

/* The server has its configuration, address and handler beforehand. It starts to listen. */
bool loop_open(Server *server, Error *error);
/* Serves until it is stopped, and finishes the work in hand. Returns whether it has freed
 * everything; if not, threads still run, and the process must end without running exit handlers. */
bool loop_run(Server *server);
