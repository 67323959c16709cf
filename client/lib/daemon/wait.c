#include "client/lib/daemon/wait.h"

#include <math.h>

#include "common/log.h"

/* A signal may go to another thread, and then does not end this one's poll(). */
static const double LONGEST_SECONDS = 0.1;
static const double SUSPENDED_SECONDS = 1; /* a wait that took longer was not this thread's doing */

static bool (*interrupter)(void);

void wait_set_interrupter(bool (*is_interrupted)(void)) {
    interrupter = is_interrupted;
}

bool wait_briefly(struct pollfd file, double seconds, double *waited, Error *error) {
    double began = log_clock();
    bool is_ready = poll(&file, 1, (int)ceil(1e3 * fmin(seconds, LONGEST_SECONDS))) > 0;
    bool is_interrupted = !is_ready && interrupter && interrupter();
    *waited += fmin(log_clock() - began, SUSPENDED_SECONDS);
    return !is_interrupted || error_set(error, ERROR_INTERRUPTED, "the wait was interrupted");
}
