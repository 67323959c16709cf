/* One client's socket. A connection has one request in hand at a time, and lives until that is
 * answered. */
#pragma once

#include "daemon/server/parse.h"
#include "daemon/server/server.h"

typedef enum { READING, ANSWERING, QUEUED /* for a compile */, WRITING } ConnectionState;

struct Connection {
    Server *server;
    Connection *next, *next_waiter;
    uv_pipe_t pipe;
    uv_write_t write;
    Requester requester;
    pid_t process;
    ConnectionState state;
    double since;         /* when the state began */
    bool greeted, doomed; /* a doomed one is closed after its reply */
    bool wants_pulse;
    double pulsed;
    uint8_t header[FRAME_HEADER];
    Bytes frame;
    size_t received, capacity, held_bytes;
    Arena arena; /* the request in hand, and its reply */
    ParsedRequest parsed;
    Key key;       /* of its graph */
    Key frame_key; /* of its bytes, or empty if they are many */
    Task task;
    Reply *reply;
    Error error;
};

/* Takes one client, if one is waiting. False if memory or descriptors are short. */
bool connection_accept(Server *server);
/* Frees the frame, and counts the arena against MAX_HELD_BYTES. */
bool connection_hold_request(Connection *connection, Error *error);
/* Counts it against the limits on queued requests, or fails its arena. */
void connection_queue(Connection *connection);
/* Fails its arena unless its client is the daemon's user, or root. */
void connection_require_owner(Connection *connection);
/* How many queued requests its client has. */
int connection_rivals(const Connection *connection);
void connection_reply(Connection *connection, const Reply *reply);
/* It frees the arena first. */
void connection_fail(Connection *connection, const Error *error);
void connection_close(Connection *connection);
/* Shows a client that has waited a while that the daemon is not frozen. */
void connection_pulse(Connection *connection);
