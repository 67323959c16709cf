/* The daemon's loop and what hangs from it. Everything here belongs to the loop's thread; workers
 * touch only their own task, the cache and the toolchain. */
#pragma once

#include "daemon/cache/cache.h"
#include "daemon/server/workers.h"
#include "daemon/toolchain/toolchain.h"

#define CONTAINER_OF(pointer, type, field) ((type *)((char *)(pointer)-offsetof(type, field)))

typedef struct Connection Connection;
typedef struct Build Build;
typedef struct KernelBuild KernelBuild;

typedef struct {
    Places places;
    int workers;
    double idle_seconds; /* 0: never stop for being idle */
} Settings;

typedef struct {
    Settings settings;
    uv_loop_t loop;
    uv_pipe_t listener;
    uv_timer_t housekeeping;
    uv_signal_t signals[2];
    int lock;
    Cache *cache;
    Toolchain *toolchain;
    Workers *workers;
    Task warming, flushing;
    bool flush_due, flush_running, stopping;
    double last_active;
    Connection *connections;
    Build *builds; /* in flight, and likewise the kernels */
    KernelBuild *kernels;
} Server;

/* server.c */

/* Takes the socket and listens on it. `taken` says if that failed because another daemon has it. */
bool server_open(Server *server, const Settings *settings, bool *taken, Error *error);
/* Serves until it is stopped, finishes the work in hand, and frees everything. */
void server_run(Server *server);
void server_stop(Server *server);
void server_note_activity(Server *server);

/* connection.c: a connection has one request in hand at a time, and lives until it is answered. */

struct Connection {
    Server *server;
    Connection *next, *next_waiter;
    uv_pipe_t pipe;
    uv_write_t write;
    Arena arena; /* the request in hand, and its reply */
    uint8_t header[FRAME_HEADER];
    Bytes frame;
    size_t received, capacity;
    bool greeted, answering, doomed; /* a doomed one is closed after its reply */
};

void connection_accept(Server *server);
void connection_reply(Connection *connection, const Reply *reply);
void connection_fail(Connection *connection, const Error *error);
void connection_close(Connection *connection);

/* requests.c */

void request_handle(Connection *connection, Bytes frame);
void request_reply_compiled(Connection *connection, const CacheEntry *entry,
                            Gcd__Compiled__Source source);

/* builds.c */

/* Answers the connection once the entry is compiled. The request stays in its arena till then. */
void build_start(Connection *connection, const Gcd__Compile *compile, const CacheEntry *entry);
/* Waits for a compile of the same key, if one is in flight. */
bool build_join(Connection *connection, const Key *key);
/* Answers with the text of each stage. */
void build_dump(Connection *connection, const Gcd__Compile *compile);
