/* Start, housekeeping and stop. */
#include "daemon/server/server.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/log.h"

enum { TICK_MILLISECONDS = 250, STOPPING_TICK_MILLISECONDS = 2 };
static const double FAREWELL_SECONDS = 5; /* for a client to read its last reply */

/* Whoever holds the lock owns the socket's name, and holds it until it dies. So a socket without a
 * lock is stale, and a daemon that is merely suspended keeps its socket. */
static bool take_lock(Server *server, bool *taken, Error *error) {
    char path[PATH_MAX + 8];
    snprintf(path, sizeof path, "%s.lock", server->settings.places.socket);
    server->lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (server->lock < 0)
        return error_set(error, ERROR_SYSTEM, "cannot open %s: %s", path, strerror(errno));
    if (flock(server->lock, LOCK_EX | LOCK_NB) == 0)
        return true;
    *taken = errno == EWOULDBLOCK;
    return *taken ? error_set(error, ERROR_DAEMON, "another gcdd serves %s",
                              server->settings.places.socket)
                  : error_set(error, ERROR_SYSTEM, "cannot lock %s: %s", path, strerror(errno));
}

static void on_connection(uv_stream_t *listener, int status) {
    if (status == 0)
        connection_accept(listener->data);
    else
        log_line(LOG_WARNING, "cannot accept a client: %s", uv_strerror(status));
}

static bool listen_on_socket(Server *server, Error *error) {
    const char *path = server->settings.places.socket;
    struct stat old;
    if (lstat(path, &old) == 0 && !S_ISSOCK(old.st_mode))
        return error_set(error, ERROR_SYSTEM, "%s exists and is not a socket", path);
    unlink(path);
    int socket_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (socket_fd < 0 || places_bind(socket_fd, path) != 0)
        return error_set(error, ERROR_SYSTEM, "cannot bind %s: %s", path, strerror(errno));
    uv_pipe_init(&server->loop, &server->listener, false);
    server->listener.data = server;
    int result = uv_pipe_open(&server->listener, socket_fd);
    if (result == 0)
        result = uv_listen((uv_stream_t *)&server->listener, SOMAXCONN, on_connection);
    return result == 0 ||
           error_set(error, ERROR_SYSTEM, "cannot listen on %s: %s", path, uv_strerror(result));
}

static void warm(Task *task) {
    toolchain_warm(CONTAINER_OF(task, Server, warming)->toolchain);
}

static void flush(Task *task) {
    cache_flush(CONTAINER_OF(task, Server, flushing)->cache);
}

static void flushed(Task *task) {
    CONTAINER_OF(task, Server, flushing)->flush_running = false;
}

void server_note_activity(Server *server) {
    server->last_active = log_clock();
    server->flush_due = true;
}

static void close_down(Server *server) {
    workers_stop(server->workers);
    uv_close((uv_handle_t *)&server->housekeeping, NULL);
    for (size_t i = 0; i < COUNT_OF(server->signals); i++)
        uv_close((uv_handle_t *)&server->signals[i], NULL);
}

static void keep_house(uv_timer_t *timer) {
    Server *server = timer->data;
    double quiet = log_clock() - server->last_active, limit = server->settings.idle_seconds;
    bool working = workers_busy(server->workers);
    if (server->stopping) {
        for (Connection *c = server->connections; c; c = c->next)
            if (!c->answering || (!working && quiet > FAREWELL_SECONDS))
                connection_close(c);
        if (!working && !server->connections)
            close_down(server);
    } else if (server->flush_due && !server->flush_running) {
        server->flush_due = false;
        server->flush_running = true;
        workers_submit(server->workers, &server->flushing, true);
    } else if (limit > 0 && quiet > limit && !working && !server->connections) {
        log_line(LOG_INFO, "idle for %g seconds", limit);
        server_stop(server);
    }
}

void server_stop(Server *server) {
    if (server->stopping)
        return;
    server->stopping = true;
    unlink(server->settings.places.socket);
    uv_close((uv_handle_t *)&server->listener, NULL);
    uv_timer_start(&server->housekeeping, keep_house, 0, STOPPING_TICK_MILLISECONDS);
}

static void on_signal(uv_signal_t *signal, int number) {
    log_line(LOG_INFO, "stopping on signal %d", number);
    server_stop(signal->data);
}

bool server_open(Server *server, const Settings *settings, bool *taken, Error *error) {
    *server = (Server){*settings, .warming = {warm}, .flushing = {flush, flushed},
                       .last_active = log_clock()};
    *taken = false;
    if (!take_lock(server, taken, error))
        return false;
    if (uv_loop_init(&server->loop) != 0)
        return error_set(error, ERROR_SYSTEM, "cannot make an event loop");
    if (!listen_on_socket(server, error))
        return false;
    server->toolchain = toolchain_new(&settings->places);
    server->cache = cache_open(settings->places.cache_dir);
    if (!server->toolchain || !server->cache)
        return error_set(error, ERROR_MEMORY, "out of memory");
    if (!(server->workers = workers_start(&server->loop, settings->workers, error)))
        return false;

    const int numbers[] = {SIGINT, SIGTERM};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        uv_signal_init(&server->loop, &server->signals[i]);
        server->signals[i].data = server;
        uv_signal_start(&server->signals[i], on_signal, numbers[i]);
    }
    uv_timer_init(&server->loop, &server->housekeeping);
    server->housekeeping.data = server;
    uv_timer_start(&server->housekeeping, keep_house, TICK_MILLISECONDS, TICK_MILLISECONDS);
    workers_submit(server->workers, &server->warming, false);
    return true;
}

void server_run(Server *server) {
    uv_run(&server->loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->loop);
    cache_close(server->cache);
    toolchain_free(server->toolchain);
    close(server->lock);
}
