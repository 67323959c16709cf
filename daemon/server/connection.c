/* Frames in and out, and the limits on who may hold what. Nothing is read from a client between its
 * request and the end of the reply, so one that stalls or floods holds one frame's memory and
 * nobody's time. It loses even that once somebody else needs the room. */
#include "daemon/server/connection.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/log.h"
#include "common/system/peers.h"

enum { FIRST_CAPACITY = 256 << 10, FREE_BYTES = 1 << 20 /* that anybody may hold */ };
static const double STALL_SECONDS = 2, PULSE_SECONDS = 1;

static void enter(Connection *c, ConnectionState state) {
    c->server->queued += (state == QUEUED) - (c->state == QUEUED);
    c->state = state;
    c->since = log_clock();
}

static void release(uv_handle_t *pipe) {
    Connection *c = pipe->data, **link = &c->server->connections;
    while (*link != c)
        link = &(*link)->next;
    *link = c->next;
    arena_free(&c->arena);
    free(c->frame.data);
    free(c);
}

static bool is_closing(const Connection *c) {
    return uv_is_closing((const uv_handle_t *)&c->pipe);
}

static void let_go(Connection *c) {
    c->server->held_bytes -= c->held_bytes;
    c->held_bytes = 0;
}

void connection_close(Connection *c) {
    if (is_closing(c))
        return;
    let_go(c);
    c->server->connection_count--;
    uv_close((uv_handle_t *)&c->pipe, release);
}

/* Limits */

/* Closes the connection that has kept the daemon waiting longest, of those that hold this much. */
static bool drop_stalled(const Connection *newcomer, size_t least_bytes) {
    Connection *stalled = NULL;
    double since = log_clock() - STALL_SECONDS;
    for (Connection *c = newcomer->server->connections; c; c = c->next) {
        if (c != newcomer && (c->state == READING || c->state == WRITING) && !is_closing(c) &&
            c->held_bytes >= least_bytes && c->since < since) {
            stalled = c;
            since = c->since;
        }
    }
    if (stalled) {
        log_line(LOG_INFO, "hanging up on process %d, which has stalled", stalled->process);
        connection_close(stalled);
    }
    return stalled;
}

static bool refuse(const Connection *c, Error *error, const char *what, size_t limit) {
    cache_count(c->server->cache, COUNTER_refusals, 1);
    return error_set(error, ERROR_DAEMON, "the daemon is at its limit of %zu %s", limit, what);
}

static bool hold(Connection *c, size_t bytes, Error *error) {
    let_go(c);
    if (bytes <= FREE_BYTES)
        return true;
    while (c->server->held_bytes + bytes > MAX_HELD_BYTES)
        if (!drop_stalled(c, 1))
            return refuse(c, error, "GiB for requests and replies", MAX_HELD_BYTES >> 30);
    c->server->held_bytes += c->held_bytes = bytes;
    return true;
}

static void forget_frame(Connection *c) {
    free(c->frame.data);
    c->frame = (Bytes){0};
    c->received = c->capacity = 0;
}

bool connection_hold_request(Connection *c, Error *error) {
    forget_frame(c);
    return hold(c, c->arena.reserved, error);
}

int connection_rivals(const Connection *c) {
    int count = 0;
    for (const Connection *other = c->server->connections; other; other = other->next)
        count += other->state == QUEUED && other->requester.user == c->requester.user &&
                 (c->server->config.is_shared || other->process == c->process);
    return count;
}

void connection_queue(Connection *c) {
    Error error;
    if (c->server->queued >= MAX_QUEUED)
        refuse(c, &error, "requests that wait for a compile", MAX_QUEUED);
    else if (connection_rivals(c) >= MAX_QUEUED_BY_CLIENT)
        refuse(c, &error, "waiting requests from one client", MAX_QUEUED_BY_CLIENT);
    else {
        enter(c, QUEUED);
        return;
    }
    arena_raise(&c->arena, &error);
}

void connection_require_owner(Connection *c) {
    if (!peer_is_trusted(c->requester.user))
        arena_fail(&c->arena, ERROR_INVALID, "only the daemon's owner, user %u, may do that",
                   geteuid());
}

/* Reading */

/* Offers exactly the rest of the header or the frame. The buffer grows with what has arrived, not
 * with what the header promises. */
static void offer(uv_handle_t *pipe, size_t suggested, uv_buf_t *buffer) {
    Connection *c = pipe->data;
    (void)suggested;
    if (c->received < FRAME_HEADER) {
        *buffer =
            uv_buf_init((char *)c->header + c->received, FRAME_HEADER - (unsigned)c->received);
        return;
    }
    size_t have = c->received - FRAME_HEADER;
    if (have == c->capacity) {
        size_t wanted =
            2 * have + FIRST_CAPACITY < c->frame.len ? 2 * have + FIRST_CAPACITY : c->frame.len;
        uint8_t *larger = realloc(c->frame.data, wanted);
        c->frame.data = larger ? larger : c->frame.data;
        c->capacity = larger ? wanted : have;
    }
    *buffer = uv_buf_init(c->frame.data ? (char *)c->frame.data + have : NULL,
                          (unsigned)(c->capacity - have));
}

static bool admit_frame(Connection *c, Error *error) {
    c->frame.len = wire_frame_length(c->header);
    c->since = log_clock();
    if (c->frame.len > MAX_FRAME)
        return error_set(error, ERROR_INVALID, "a frame of %zu bytes passes the limit of %d",
                         c->frame.len, MAX_FRAME);
    return hold(c, c->frame.len, error);
}

static void on_read(uv_stream_t *pipe, ssize_t count, const uv_buf_t *buffer) {
    Connection *c = pipe->data;
    Error error;
    (void)buffer;
    if (count < 0) {
        connection_close(c);
        return;
    }
    c->received += (size_t)count;
    if (count && c->received == FRAME_HEADER && !admit_frame(c, &error)) {
        uv_read_stop(pipe);
        c->doomed = true;
        connection_fail(c, &error);
    } else if (c->received == FRAME_HEADER + c->frame.len) {
        uv_read_stop(pipe);
        enter(c, ANSWERING);
        c->server->handle_request(c);
    }
}

static void await_request(Connection *c) {
    arena_free(&c->arena);
    forget_frame(c);
    let_go(c);
    enter(c, READING);
    if (uv_read_start((uv_stream_t *)&c->pipe, offer, on_read) != 0)
        connection_close(c);
}

/* The socket's permissions should have kept a stranger out, but they are not relied on. */
static bool admit_client(Connection *c, Error *error) {
    const Server *server = c->server;
    struct ucred peer;
    int socket;
    if (uv_fileno((uv_handle_t *)&c->pipe, &socket) != 0 || !peer_credentials(socket, &peer))
        return error_set(error, ERROR_DAEMON, "the daemon cannot tell who has connected");
    c->requester.user = peer.uid;
    c->process = peer.pid;
    if (!peer_is_trusted(peer.uid) &&
        !(server->config.is_shared && peer_is_in_group(socket, server->config.group)))
        return error_set(error, ERROR_DAEMON, "the daemon does not serve user %u: %s", peer.uid,
                         server->config.is_shared ? "it is for the members of its GCD_GROUP"
                                                  : "it is private");
    return server->connection_count <= server->max_connections || drop_stalled(c, 0) ||
           refuse(c, error, "connections", (size_t)server->max_connections);
}

bool connection_accept(Server *server) {
    Connection *c = calloc(1, sizeof *c);
    Error error;
    int socket = c ? accept4(server->address.socket, NULL, NULL, SOCK_CLOEXEC) : -1;
    if (socket < 0) {
        bool is_gone = c && (errno == EAGAIN || errno == ECONNABORTED);
        if (!is_gone)
            log_line(LOG_WARNING, "cannot accept a client: %s", strerror(errno));
        free(c);
        return is_gone;
    }
    c->server = server;
    c->next = server->connections;
    server->connections = c;
    server->connection_count++;
    uv_pipe_init(&server->loop, &c->pipe, false);
    c->pipe.data = c;
    if (uv_pipe_open(&c->pipe, socket) != 0) {
        close(socket);
        connection_close(c);
    } else if (admit_client(c, &error)) {
        await_request(c);
    } else {
        c->doomed = true;
        connection_fail(c, &error); /* an empty socket takes it at once */
        connection_close(c);
    }
    return true;
}

/* Writing */

static void on_written(uv_write_t *write, int status) {
    Connection *c = CONTAINER_OF(write, Connection, write);
    server_note_activity(c->server);
    if (status != 0 || c->doomed || is_closing(c))
        connection_close(c);
    else
        await_request(c);
}

typedef struct {
    Connection *connection;
    const Reply *reply;
} Sending;

static void send_frame(void *context) {
    const Sending *sending = context;
    Connection *c = sending->connection;
    Error error;
    Bytes frame = wire_frame(&c->arena, &sending->reply->base);
    if (!hold(c, c->arena.reserved, &error))
        arena_raise(&c->arena, &error);
    uv_buf_t buffer = uv_buf_init((char *)frame.data, (unsigned)frame.len);
    if (uv_write(&c->write, (uv_stream_t *)&c->pipe, &buffer, 1, on_written) != 0)
        connection_close(c);
}

void connection_reply(Connection *c, const Reply *reply) {
    Error error;
    server_note_activity(c->server);
    enter(c, WRITING);
    if (arena_try(&c->arena, send_frame, &(Sending){c, reply}, &error))
        return;
    if (reply->kind_case == GCD__REPLY__KIND_FAILURE)
        connection_close(c);
    else
        connection_fail(c, &error);
}

void connection_fail(Connection *c, const Error *error) {
    Gcd__Failure failure = GCD__FAILURE__INIT;
    Reply reply = GCD__REPLY__INIT;
    failure.code = error->code;
    failure.message = (char *)error->message;
    if (error->call != NO_CALL) {
        failure.place_case = GCD__FAILURE__PLACE_CALL;
        failure.call = (uint32_t)error->call;
    }
    reply.kind_case = GCD__REPLY__KIND_FAILURE;
    reply.failure = &failure;
    log_line(LOG_INFO, "refused a request of user %u: %s", c->requester.user, error->message);
    arena_free(&c->arena);
    forget_frame(c);
    connection_reply(c, &reply);
}

/* A socket takes so few bytes whole or not at all. */
void connection_pulse(Connection *c) {
    char empty_frame[FRAME_HEADER] = {0};
    uv_buf_t buffer = uv_buf_init(empty_frame, sizeof empty_frame);
    double now = log_clock();
    if (!c->wants_pulse || (c->state != ANSWERING && c->state != QUEUED) || is_closing(c) ||
        now - fmax(c->since, c->pulsed) < PULSE_SECONDS)
        return;
    c->pulsed = now;
    uv_try_write((uv_stream_t *)&c->pipe, &buffer, 1);
}
