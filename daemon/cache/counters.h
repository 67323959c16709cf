/* Everything that the daemon counts. The counts are kept in the cache, so they outlive a daemon. */
#pragma once

#include "common/departures.h"

#define COUNTERS(X)                                                                                \
    X(requests)                                                                                    \
    X(hits)                                                                                        \
    X(misses)                                                                                      \
    X(joined)   /* waited for an identical request in flight */                                    \
    X(failures) /* requests that got an error */                                                   \
    X(rerouted) /* failures that only sent their graph another way */                              \
    X(kernels_compiled)                                                                            \
    X(kernels_reused)                                                                              \
    X(evictions) /* entries dropped, for whatever reason */                                        \
    X(damaged)   /* entries that failed their checksum */                                          \
    X(rebuilds)  /* damaged databases that were set aside */                                       \
    X(uncached)  /* results that could not be stored */                                            \
    X(refusals)  /* connections and requests past a limit */                                       \
    X(remote_hits)                                                                                 \
    X(remote_stores)                                                                               \
    X(remote_rejected) /* entries with a wrong signature */                                        \
    X(remote_errors)                                                                               \
    X(frames_restored) /* by clients, in place of a trace */                                       \
    X(restore_microseconds_saved)                                                                  \
    X(microseconds_saved)                                                                          \
    DEPARTURES(X)

#define X(name) COUNTER_##name,
typedef enum { COUNTERS(X) COUNTER_COUNT } Counter;
#undef X

const char *counter_name(Counter counter);
