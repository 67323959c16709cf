/* The winners of choices. */
#pragma once

#include "daemon/server/connection.h"

/* Answers the connection's ballot, now or later. It may fail its arena. */
void verdict_start(Connection *connection);
