#include "client/lib/run/replay/policy.h"

#include <stdio.h>

#include "common/log.h"

enum {
    FORGIVING_CALLS = 100, /* so many replays in a row take one recording off the count */
    MOST_FAILURES = 2,     /* another thread can spoil a capture, so one is tried again */
};

/* The caller holds the lock. */
static void give_up(ReplayPolicy *p, const Executor *e, int input, const char *what,
                    const char *why) {
    if (atomic_exchange(&p->has_given_up, true))
        return;
    snprintf(p->reason, sizeof p->reason, "%s: %.160s", what, why);
    p->input = input;
    p->counts->skips++;
    e->call->gave_up = true;
}

bool policy_charge(ReplayPolicy *p, const Executor *e, bool is_new, int input, const char *reason) {
    log_line(LOG_DEBUG, "a CUDA graph must be recorded again: %s", reason);
    pthread_mutex_lock(&p->lock);
    p->unexpected += is_new;
    p->quiet_calls = 0;
    if (p->unexpected > p->limit)
        give_up(p, e, input, "too many re-recordings", reason);
    pthread_mutex_unlock(&p->lock);
    return !p->has_given_up;
}

void policy_note_failure(ReplayPolicy *p, const Executor *e, const Error *error) {
    log_line(LOG_INFO, "cannot record a CUDA graph: %s", error->message);
    pthread_mutex_lock(&p->lock);
    if (++p->failures > MOST_FAILURES)
        give_up(p, e, -1, "recording fails", error->message);
    pthread_mutex_unlock(&p->lock);
}

void policy_note_replay(ReplayPolicy *p) {
    pthread_mutex_lock(&p->lock);
    if (p->unexpected && ++p->quiet_calls % FORGIVING_CALLS == 0)
        p->unexpected--;
    pthread_mutex_unlock(&p->lock);
}
