/* Starting the daemon that belongs to this library. */
#pragma once

#include "common/system/paths.h"

/* Runs `gcdd --detach`, which returns once some daemon has the socket, or this one is dead. It
 * gives up when `waited` reaches `seconds`, and that is no failure either. */
bool start_daemon(const Paths *paths, double seconds, double *waited, Error *error);
