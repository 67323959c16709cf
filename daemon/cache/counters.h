/* Everything that the daemon counts. The counts are kept in the cache, so they outlive a daemon. */
#pragma once

/* A client's reasons for leaving the direct route have the prefix "via_aot_". */
#define COUNTERS(X)                                                                                \
    X(requests)                                                                                    \
    X(hits)                                                                                        \
    X(misses)                                                                                      \
    X(joined)   /* waited for an identical request in flight */                                    \
    X(failures) /* requests that got an error */                                                   \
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
    X(microseconds_saved)                                                                          \
    X(via_aot_requested)                                                                           \
    X(via_aot_gradients)                                                                           \
    X(via_aot_python_call)                                                                         \
    X(via_aot_higher_order_op)                                                                     \
    X(via_aot_tensor_subclass)                                                                     \
    X(via_aot_data_dependent)                                                                      \
    X(via_aot_aliasing)                                                                            \
    X(via_aot_mismatch)                                                                            \
    X(via_aot_other)

#define X(name) COUNTER_##name,
typedef enum { COUNTERS(X) COUNTER_COUNT } Counter;
#undef X

const char *counter_name(Counter counter);
