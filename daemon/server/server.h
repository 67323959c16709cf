/* The daemon's loop and what hangs from it. Everything here belongs to the loop's thread; workers
 * touch only their own task, the configuration, the cache and the toolchain. */
#pragma once

#include <stdatomic.h>

#include "daemon/cache/cache.h"
#include "daemon/remote/fleet.h"
#include "daemon/server/address.h"
#include "daemon/server/inquiry.h"
#include "daemon/server/recent.h"
#include "daemon/server/workers.h"
#include "daemon/toolchain/toolchain.h"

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
typedef struct KernelBuild KernelBuild;

/* All but the first have one thread, so that no kind of work waits behind another. */
typedef enum {
    COMPILERS,
    SCRIBE, /* stores entries and counts */
    OFFICE, /* answers the tools */
    PORTER, /* reads large requests */
    POOLS
} Pool;

typedef enum { SERVING, STOPPING, RESTARTING } Phase;

typedef struct {
    Config config;
    Address address;
    bool owns_log; /* standard error is a file that it keeps from growing */
    uv_loop_t loop;
    uv_pipe_t listener;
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
    atomic_int connection_count, queued; /* the office reads them */
    size_t held_bytes;
    Build *builds; /* in flight, and likewise the kernels */
    KernelBuild *kernels;
} Server;

/* server.c */

/* Its configuration and address are there beforehand. It starts to listen. */
bool server_open(Server *server, Error *error);
/* Serves until it is stopped, and finishes the work in hand. Returns whether it has freed
 * everything; if not, threads still run, and the process must end without running exit handlers. */
bool server_run(Server *server);
void server_stop(Server *server);
void server_note_activity(Server *server);
double server_setting(const Server *server, SettingId id);

/* connection.c: a connection has one request in hand at a time, and lives until it is answered. */

typedef enum { READING, ANSWERING, QUEUED /* for a compile */, WRITING } Stage;

struct Connection {
    Server *server;
    Connection *next, *next_waiter;
    uv_pipe_t pipe;
    uv_write_t write;
    Requester requester;
    pid_t process;
    Stage stage;
    double since;         /* when the stage began */
    bool greeted, doomed; /* a doomed one is closed after its reply */
    uint8_t header[FRAME_HEADER];
    Bytes frame;
    size_t received, capacity, held_bytes;
    Arena arena; /* the request in hand, and its reply */
    Inquiry inquiry;
    Key key;       /* of its graph */
    Key frame_key; /* of its bytes, or empty if they are many */
    Task task;
    Reply *reply;
    Error error;
};

void connection_accept(Server *server);
/* Frees the frame, and counts the arena against MAX_HELD_BYTES. */
bool connection_hold_request(Connection *connection, Error *error);
/* Counts it against the limits on queued requests, or fails its arena. */
void connection_queue(Connection *connection);
/* How many queued requests its client has. */
int connection_rivals(const Connection *connection);
void connection_reply(Connection *connection, const Reply *reply);
/* It frees the arena first. */
void connection_fail(Connection *connection, const Error *error);
void connection_close(Connection *connection);

/* requests.c */

void request_handle(Connection *connection);
Reply *request_new_reply(Connection *connection, Gcd__Reply__KindCase kind);
void request_require_owner(Connection *connection);
/* `uncached` says why the entry could not be stored, or is "". */
void request_reply_compiled(Connection *connection, const CacheEntry *entry,
                            Gcd__Compiled__Source source, const char *uncached);

/* office.c: reports, and orders that change the cache. */

/* Fails the arena unless the request is one of them, and its sender may make it. */
void office_admit(Connection *connection);
/* The arena passes to another thread, so this must not be called under its arena_try(). */
void office_take(Connection *connection);

/* builds.c and drafts.c. Each answers the connection later, or fails its arena now. */

/* Waits for a compile of the same key, if one is in flight. */
bool build_join(Connection *connection);
void build_start(Connection *connection, bool was_damaged);
/* For a dump, an inspection or a plan, which need no kernel compiled. */
void draft_start(Connection *connection);
