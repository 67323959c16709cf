/* Every wait for a daemon is a series of short ones, between which the host may interrupt it. */
#pragma once

#include <poll.h>

#include "common/error.h"

static const struct pollfd WAIT_FOR_NOTHING = {-1};

/* For the whole process. It is called on the thread that waits. */
void wait_set_interrupter(bool (*is_interrupted)(void));
/* Returns when the file is ready, after `seconds`, or sooner. It adds the time to `waited`, but for
 * any that this process was suspended: the daemon may have been too. False if it is interrupted. */
bool wait_briefly(struct pollfd file, double seconds, double *waited, Error *error);
