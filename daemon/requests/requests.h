/* The way of a request: it is read, and then answered at once or handed on. */
#pragma once

#include "daemon/server/connection.h"

/* A Server's `handle_request`. */
void request_handle(Connection *connection);
