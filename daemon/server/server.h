/* The state of a running daemon. Everything here belongs to the loop's thread; workers
 * touch only their own task, the configuration, the cache and the toolchain. */
#pragma once

#include <stdatomic.h>

#include "common/system/ceilings.h"
#include "daemon/cache/cache.h"
#include "daemon/remote/fleet.h"
#include "daemon/server/address.h"
#include "daemon/server/recent.h"
#include "daemon/toolchain/toolchain.h"
#include "daemon/workers/workers.h"

/* docs/operations.md states these. A client is a process, or a user if the daemon is shared. */
enum {
    MAX_CONNECTIONS = 1024,
    MAX_QUEUED = 768, /* requests that wait for a compile */
    MAX_QUEUED_BY_CLIENT = 256,
    MAX_REQUEST_BYTES = 1 << 30, /* to unpack and answer one request */
};
static const size_t MAX_HELD_BYTES = (size_t)2 << 30; /* by all requests and replies together */

typedef struct Connection Connection;
typedef struct Build Build;
typedef struct Hearing Hearing;
typedef struct KernelBuild KernelBuild;

/* All but the first have one thread, so that no kind of work waits behind another. */
typedef enum {
    POOL_COMPILE,
    POOL_STORE, /* stores entries and counts */
    POOL_ADMIN, /* answers the tools */
    POOL_PARSE, /* reads large requests */
    POOLS
} Pool;

typedef enum { SERVING, STOPPING, RESTARTING } Phase;

typedef struct {
    Config config;
    Address address;
    /* Gets each connection that has read a whole frame, and must see that it is answered. */
    void (*handle_request)(Connection *connection);
    bool owns_log; /* standard error is a file that it keeps from growing */
    bool started_by_client;
    Ceilings ceilings;
    uv_loop_t loop;
    uv_poll_t listener;
    uv_timer_t housekeeping;
    uv_signal_t signals[2];
    Cache *cache;
    Recent recent;
    Toolchain *toolchain;
    Fleet *fleet; /* NULL without a remote tier */
    Workers *pools[POOLS];
    Task warming, flushing;
    bool cache_fits; /* what the last flush found */
    Key warming_key;
    Phase phase;
    bool flush_due, flush_running, accept_due, is_tidy;
    double last_active, last_tick;
    Connection *connections;
    int max_connections;
    atomic_int connection_count, queued; /* the admin thread reads them */
    size_t held_bytes;
    Build *builds; /* in flight, and likewise the kernels and the ballots */
    KernelBuild *kernels;
    Hearing *hearings;
} Server;

/* Takes no more clients. The loop ends once the work in hand is done. */
void server_wind_down(Server *server, Phase phase);
/* Winds down, and gives up the socket's name to a successor. */
void server_stop(Server *server);
void server_note_activity(Server *server);
double server_setting(const Server *server, SettingId id);
