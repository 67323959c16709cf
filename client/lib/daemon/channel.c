#include "client/lib/daemon/channel.h"

#include <errno.h>
#include <math.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/lib/daemon/wait.h"
#include "common/system/paths.h"

typedef struct {
    Patience patience;
    double waited, silent_since;
} Watch;

int channel_open(Channel *c, const char *path) {
    c->path = path;
    c->lost = c->silent = false;
    c->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (c->socket >= 0 && paths_connect(c->socket, path) == 0)
        return 0;
    int cause = errno;
    if (c->socket >= 0)
        close(c->socket);
    return cause;
}

/* Another thread may have forked meanwhile, and its child's copy must not keep the connection up.
 */
void channel_close(Channel *c) {
    shutdown(c->socket, SHUT_RDWR);
    close(c->socket);
}

static void await(Channel *c, short events, Watch *w) {
    Error error;
    double quiet = w->silent_since + w->patience.silence - w->waited;
    double left = fmin(quiet, w->patience.seconds - w->waited);
    c->silent = quiet <= 0;
    if (left <= 0)
        arena_fail(c->arena, ERROR_DAEMON, "the daemon at %s did not answer within %g seconds",
                   c->path, c->silent ? w->patience.silence : w->patience.seconds);
    if (!wait_briefly((struct pollfd){c->socket, events}, left, &w->waited, &error))
        arena_raise(c->arena, &error);
}

/* Returns false if the daemon has hung up. */
static bool transfer(Channel *c, Bytes bytes, bool sending, Watch *w) {
    for (size_t done = 0; done < bytes.len;) {
        ssize_t count = sending ? send(c->socket, bytes.data + done, bytes.len - done, MSG_NOSIGNAL)
                                : recv(c->socket, bytes.data + done, bytes.len - done, 0);
        if (count > 0) {
            done += (size_t)count;
            w->silent_since = w->waited;
        } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
            return false;
        } else {
            await(c, sending ? POLLOUT : POLLIN, w);
        }
    }
    return true;
}

static Bytes receive(Channel *c, size_t size, Watch *w) {
    if (size > MAX_FRAME)
        arena_fail(c->arena, ERROR_DAEMON, "what listens at %s is not gcdd", c->path);
    Bytes bytes = {size, arena_alloc(c->arena, size, 1)};
    c->lost = !transfer(c, bytes, false, w);
    if (c->lost)
        arena_fail(c->arena, ERROR_DAEMON, "the daemon at %s hung up", c->path);
    return bytes;
}

static noreturn void raise_failure(Arena *arena, const Gcd__Failure *failure) {
    Error error;
    bool known = failure->code > ERROR_NONE && failure->code <= ERROR_SYSTEM;
    error_set(&error, known ? (ErrorCode)failure->code : ERROR_DAEMON, "%s", failure->message);
    error.call = failure->place_case ? (int)failure->call : NO_CALL;
    arena_raise(arena, &error);
}

Reply *channel_ask(Channel *c, const Request *request, Gcd__Reply__KindCase expected,
                   Patience patience) {
    Watch watch = {patience};
    /* A daemon that refuses and hangs up before it has read all has still said why. */
    transfer(c, wire_frame(c->arena, &request->base), true, &watch);
    size_t length = 0;
    while (!length) /* an empty frame is a pulse */
        length = wire_frame_length(receive(c, FRAME_HEADER, &watch).data);
    Reply *reply = UNPACK(c->arena, reply, receive(c, length, &watch));
    if (reply->kind_case == GCD__REPLY__KIND_FAILURE)
        raise_failure(c->arena, reply->failure);
    if (reply->kind_case != expected)
        arena_fail(c->arena, ERROR_DAEMON, "the daemon's reply is of the wrong kind");
    return reply;
}
