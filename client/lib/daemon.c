#include "client/lib/daemon.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "build_info.h"
#include "common/log.h"
#include "common/text.h"

static const double GREETING_SECONDS = 10, DEFAULT_SECONDS = 600;

typedef struct {
    Arena *arena;
    const Places *places;
    const Request *request;
    Reply *reply;
    int socket;
    double seconds, allowed, deadline;
    bool lost; /* the daemon went away, so another might do */
} Exchange;

static double timeout_setting(Arena *arena) {
    const char *setting = getenv("GCD_TIMEOUT");
    char *end = NULL;
    double seconds = setting && *setting ? text_read_real(setting, &end) : DEFAULT_SECONDS;
    if ((end && *end) || !(seconds > 0))
        arena_fail(arena, ERROR_INVALID, "GCD_TIMEOUT must be a positive number of seconds");
    return seconds;
}

static void allow(Exchange *x, double seconds) {
    x->allowed = fmin(seconds, x->seconds);
    x->deadline = log_clock() + x->allowed;
}

static void transfer(Exchange *x, uint8_t *data, size_t size, bool sending) {
    for (size_t done = 0; done < size;) {
        ssize_t count = sending ? send(x->socket, data + done, size - done, MSG_NOSIGNAL)
                                : recv(x->socket, data + done, size - done, 0);
        if (count > 0) {
            done += (size_t)count;
            continue;
        }
        if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
            x->lost = true;
            arena_fail(x->arena, ERROR_DAEMON, "the daemon at %s hung up", x->places->socket);
        }
        double left = x->deadline - log_clock();
        if (left <= 0)
            arena_fail(x->arena, ERROR_DAEMON, "the daemon at %s did not answer within %g seconds",
                       x->places->socket, x->allowed);
        poll(&(struct pollfd){x->socket, sending ? POLLOUT : POLLIN}, 1,
             (int)fmin(left * 1e3 + 1, 1e6));
    }
}

static Reply *converse(Exchange *x, const Request *request) {
    Bytes frame = wire_frame(x->arena, &request->base);
    uint8_t header[FRAME_HEADER];
    transfer(x, frame.data, frame.len, true);
    transfer(x, header, sizeof header, false);
    frame.len = wire_frame_length(header);
    if (frame.len > MAX_FRAME)
        arena_fail(x->arena, ERROR_DAEMON, "what listens at %s is not gcdd", x->places->socket);
    frame.data = arena_alloc(x->arena, frame.len, 1);
    transfer(x, frame.data, frame.len, false);
    Reply *reply = UNPACK(x->arena, reply, frame);
    if (reply->kind_case != GCD__REPLY__KIND_FAILURE)
        return reply;
    const Gcd__Failure *failure = reply->failure;
    Error error;
    bool known = failure->code > ERROR_NONE && failure->code <= ERROR_SYSTEM;
    error_set(&error, known ? (ErrorCode)failure->code : ERROR_DAEMON, "%s", failure->message);
    error.call = failure->place_case ? (int)failure->call : NO_CALL;
    arena_raise(x->arena, &error);
}

static void exchange(void *context) {
    Exchange *x = context;
    Request *greeting = MESSAGE(x->arena, request);
    greeting->kind_case = GCD__REQUEST__KIND_HELLO;
    greeting->hello = MESSAGE(x->arena, hello);
    greeting->hello->protocol = PROTOCOL_VERSION;
    greeting->hello->version = GCD_VERSION;
    allow(x, GREETING_SECONDS);
    converse(x, greeting);
    allow(x, x->seconds);
    x->reply = converse(x, x->request);
}

/* Returns 0, or why it failed. */
static int try_connecting(Exchange *x) {
    x->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (x->socket >= 0 && places_connect(x->socket, x->places->socket) == 0)
        return 0;
    int cause = errno;
    if (x->socket >= 0)
        close(x->socket);
    return cause;
}

/* After a start, the socket may still be another starter's to bind, or a stopping daemon's to give
 * up, so both are tried again for a while. */
static bool connect_to_daemon(Exchange *x, Starting starting) {
    allow(x, GREETING_SECONDS);
    for (unsigned pause = 0;; pause = pause < 100000 ? 2 * pause + 1000 : pause) {
        Error error;
        int cause = try_connecting(x);
        bool absent = cause == ENOENT || cause == ECONNREFUSED;
        if (!cause || (absent && starting == NEVER_START))
            return !cause;
        if ((!absent && cause != EAGAIN) || log_clock() > x->deadline)
            arena_fail(x->arena, ERROR_DAEMON, "cannot connect to %s: %s", x->places->socket,
                       strerror(cause));
        usleep(pause);
        if (absent && !daemon_start(x->places, &error))
            arena_raise(x->arena, &error);
    }
}

Reply *daemon_ask(Arena *arena, const Places *places, Starting starting, const Request *request,
                  Gcd__Reply__KindCase expected) {
    for (int attempt = 0;; attempt++) {
        Exchange x = {arena, places, request, .seconds = timeout_setting(arena)};
        Error error;
        if (!connect_to_daemon(&x, starting))
            return NULL;
        bool answered = arena_try(arena, exchange, &x, &error);
        close(x.socket);
        if (answered && x.reply->kind_case != expected)
            arena_fail(arena, ERROR_DAEMON, "the daemon's reply is of the wrong kind");
        if (answered)
            return x.reply;
        if (!x.lost || attempt > 0)
            arena_raise(arena, &error);
    }
}

Request *daemon_request(Arena *arena, Gcd__Request__KindCase kind) {
    Request *request = MESSAGE(arena, request);
    request->kind_case = kind;
    request->stats = MESSAGE(arena, empty); /* the fields of a oneof share their memory */
    return request;
}
