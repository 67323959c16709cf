/* Frames in and out. Nothing is read from a client between its request and the end of the reply,
 * so one that stalls or floods holds one frame's memory and nobody's time. */
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "daemon/server/server.h"

enum { FIRST_CAPACITY = 256 << 10 };

static void release(uv_handle_t *pipe) {
    Connection *c = pipe->data, **link = &c->server->connections;
    while (*link != c)
        link = &(*link)->next;
    *link = c->next;
    arena_free(&c->arena);
    free(c->frame.data);
    free(c);
}

void connection_close(Connection *c) {
    if (!uv_is_closing((uv_handle_t *)&c->pipe))
        uv_close((uv_handle_t *)&c->pipe, release);
}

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
    *buffer = uv_buf_init((char *)c->frame.data + have, (unsigned)(c->capacity - have));
}

static void take_request(Connection *c) {
    uv_read_stop((uv_stream_t *)&c->pipe);
    c->answering = true;
    if (c->frame.len > MAX_FRAME) {
        Error error;
        error_set(&error, ERROR_INVALID, "a frame of %zu bytes passes the limit of %d",
                  c->frame.len, MAX_FRAME);
        c->doomed = true;
        connection_fail(c, &error);
    } else {
        request_handle(c, c->frame);
    }
}

static void on_read(uv_stream_t *pipe, ssize_t count, const uv_buf_t *buffer) {
    Connection *c = pipe->data;
    (void)buffer;
    if (count < 0) {
        connection_close(c);
        return;
    }
    c->received += (size_t)count;
    if (c->received < FRAME_HEADER)
        return;
    c->frame.len = wire_frame_length(c->header);
    if (c->frame.len > MAX_FRAME || c->received == FRAME_HEADER + c->frame.len)
        take_request(c);
}

static void await_request(Connection *c) {
    arena_free(&c->arena);
    free(c->frame.data);
    c->frame = (Bytes){0};
    c->received = c->capacity = 0;
    c->answering = false;
    if (uv_read_start((uv_stream_t *)&c->pipe, offer, on_read) != 0)
        connection_close(c);
}

void connection_accept(Server *server) {
    Connection *c = calloc(1, sizeof *c);
    if (!c) { /* libuv would never call again for a client that is left waiting */
        log_line(LOG_ERROR, "out of memory");
        server_stop(server);
        return;
    }
    *c = (Connection){server, server->connections};
    server->connections = c;
    uv_pipe_init(&server->loop, &c->pipe, false);
    c->pipe.data = c;
    if (uv_accept((uv_stream_t *)&server->listener, (uv_stream_t *)&c->pipe) == 0)
        await_request(c);
    else
        connection_close(c);
}

static void on_written(uv_write_t *write, int status) {
    Connection *c = CONTAINER_OF(write, Connection, write);
    server_note_activity(c->server);
    if (status != 0 || c->doomed)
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
    Bytes frame = wire_frame(&c->arena, &sending->reply->base);
    uv_buf_t buffer = uv_buf_init((char *)frame.data, (unsigned)frame.len);
    if (uv_write(&c->write, (uv_stream_t *)&c->pipe, &buffer, 1, on_written) != 0)
        connection_close(c);
}

void connection_reply(Connection *c, const Reply *reply) {
    Error error;
    server_note_activity(c->server);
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
    log_line(LOG_INFO, "refused a request: %s", error->message);
    connection_reply(c, &reply);
}
