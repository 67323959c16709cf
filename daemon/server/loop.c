#include "daemon/server/loop.h"

#include <malloc.h>
#include <math.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/log.h"
#include "daemon/server/connection.h"
#include "daemon/workers/quarantine.h"

enum {
    TICK_MILLISECONDS = 250,
    COMPILER_NICENESS = 5, /* a compile gives way to the jobs that are running, but not for ever */
    MOST_HUNG = 16, /* threads, past which a restart no longer waits until the daemon is idle */
    MAX_LOG_BYTES = 1 << 20,
};
static const double FAREWELL_SECONDS = 5; /* for a client to read its reply, and for the remote */
static const double IDLE_SECONDS = 1;

/* An NVRTC that cannot compile anything must not keep the daemon from serving hits. */
static void warm(Task *task) {
    Server *server = CONTAINER_OF(task, Server, warming);
    if (quarantine_holds(&server->warming_key))
        return;
    quarantine_suspect(&server->warming_key);
    toolchain_warm(server->toolchain);
    quarantine_suspect(NULL);
}

static void never_warm(Task *task) {
    Server *server = CONTAINER_OF(task, Server, warming);
    Error ignored;
    quarantine_overdue(&server->warming_key, server_setting(server, SETTING_DEADLINE), &ignored);
}

static void flush(Task *task) {
    Server *server = CONTAINER_OF(task, Server, flushing);
    server->cache_fits = cache_flush(server->cache);
}

static void flushed(Task *task) {
    Server *server = CONTAINER_OF(task, Server, flushing);
    server->flush_running = false;
    server->flush_due |= !server->cache_fits;
}

/* When a client cannot be taken, it is left waiting until the next tick. */
static void on_connection(uv_poll_t *listener, int status, int events) {
    Server *server = listener->data;
    (void)status, (void)events;
    server->accept_due = !connection_accept(server);
    if (server->accept_due)
        uv_poll_stop(listener);
}

/* Stopping */

static void on_signal(uv_signal_t *signal, int number) {
    log_line(LOG_INFO, "stopping on signal %d", number);
    server_stop(signal->data);
}

static bool is_working(const Server *server) {
    bool working = server->queued;
    for (Pool pool = 0; pool < POOLS; pool++)
        working |= workers_busy(server->pools[pool]);
    return working;
}

static void see_clients_out(Server *server, double quiet) {
    bool working = is_working(server), late = !working && quiet > FAREWELL_SECONDS;
    for (Connection *c = server->connections; c; c = c->next)
        if (c->state == READING || late)
            connection_close(c);
    if (!working && !server->connections && (late || !fleet_busy(server->fleet)))
        uv_stop(&server->loop);
}

/* Housekeeping */

static void tidy(Server *server) {
    struct stat log;
    server->is_tidy = true;
    recent_clear(&server->recent);
    malloc_trim(0);
    if (server->owns_log && fstat(STDERR_FILENO, &log) == 0 && log.st_size > MAX_LOG_BYTES &&
        ftruncate(STDERR_FILENO, 0) == 0)
        log_line(LOG_WARNING, "the log had passed %d bytes, and was emptied", MAX_LOG_BYTES);
}

static void on_tick(uv_timer_t *timer) {
    Server *server = timer->data;
    double now = log_clock(), quiet = now - server->last_active;
    double idle_limit = server_setting(server, SETTING_IDLE_TIMEOUT);
    /* Time for which the whole daemon was suspended is no compile's fault. */
    workers_watch(server->pools[POOL_COMPILE],
                  fmin(now - server->last_tick, 2e-3 * TICK_MILLISECONDS),
                  server_setting(server, SETTING_DEADLINE));
    server->last_tick = now;
    fleet_tick(server->fleet, server->phase == SERVING);
    if (server->accept_due)
        uv_poll_start(&server->listener, UV_READABLE, on_connection);
    for (Connection *c = server->connections; c; c = c->next)
        connection_pulse(c);

    int hung = workers_abandoned(server->pools[POOL_COMPILE]);
    bool idle = !is_working(server) && !fleet_busy(server->fleet);
    if (server->phase != SERVING) {
        see_clients_out(server, quiet);
    } else if (!address_is_ours(&server->address)) {
        log_line(LOG_WARNING, "stopping, since %s has been removed", server->address.path);
        server_stop(server);
    } else if (hung >= (idle ? 1 : MOST_HUNG)) {
        log_line(LOG_WARNING, "restarting, to be rid of %d hung compile%s", hung,
                 hung > 1 ? "s" : "");
        server_wind_down(server, RESTARTING);
    } else if (server->flush_due && !server->flush_running) {
        server->flush_due = false;
        server->flush_running = true;
        workers_submit(server->pools[POOL_STORE], &server->flushing, NULL);
    } else if (idle && quiet > IDLE_SECONDS && !server->is_tidy) {
        tidy(server);
    } else if (idle && idle_limit > 0 && quiet > idle_limit && !server->connections) {
        log_line(LOG_INFO, "idle for %g seconds", idle_limit);
        server_stop(server);
    }
}

/* Starting */

/* uv_listen() would call listen() again. Clients would then see this process's user in place of the
 * service manager's, and not trust it. */
static bool start_listening(Server *server, Error *error) {
    int result = uv_poll_init(&server->loop, &server->listener, server->address.socket);
    server->listener.data = server;
    if (result == 0)
        result = uv_poll_start(&server->listener, UV_READABLE, on_connection);
    return result == 0 || error_set(error, ERROR_SYSTEM, "cannot listen on %s: %s",
                                    server->address.path, uv_strerror(result));
}

/* Clients must not use up the descriptors that the cache and the compilers need. */
static int most_connections(int workers) {
    struct rlimit files = {MAX_CONNECTIONS, MAX_CONNECTIONS};
    getrlimit(RLIMIT_NOFILE, &files);
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}) == 0)
        files.rlim_cur = files.rlim_max;
    return (int)fmax(1, fmin((double)files.rlim_cur - 64 - 4 * workers, MAX_CONNECTIONS));
}

static bool start_parts(Server *server, Error *error) {
    const Config *config = &server->config;
    int workers = (int)server_setting(server, SETTING_WORKERS);
    server->toolchain = toolchain_new(&config->paths);
    server->cache =
        cache_open(config->paths.cache_dir, (int64_t)server_setting(server, SETTING_MAX_SIZE));
    if (!server->toolchain || !server->cache)
        return error_set(error, ERROR_MEMORY, "out of memory");
    if (config->settings[SETTING_REMOTE].text &&
        !(server->fleet = fleet_open(&server->loop, server->cache, config->settings, error)))
        return false;
    for (Pool pool = 0; pool < POOLS; pool++)
        if (pool != POOL_COMPILE &&
            !(server->pools[pool] = workers_start(&server->loop, 1, 0, error)))
            return false;
    /* These come last, since they make do with as many threads as there is room for. */
    server->pools[POOL_COMPILE] = workers_start(&server->loop, workers, COMPILER_NICENESS, error);
    return server->pools[POOL_COMPILE];
}

bool loop_open(Server *server, Error *error) {
    server->max_connections = most_connections((int)server_setting(server, SETTING_WORKERS));
    server->ceilings = ceilings_read(CEILINGS_IN_FORCE, server_setting(server, SETTING_DEADLINE));
    quarantine_set_up(&server->config.paths, &server->ceilings);
    if (uv_loop_init(&server->loop) != 0)
        return error_set(error, ERROR_SYSTEM, "cannot make an event loop");
    const int numbers[] = {SIGINT, SIGTERM};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        uv_signal_init(&server->loop, &server->signals[i]);
        server->signals[i].data = server;
        uv_signal_start(&server->signals[i], on_signal, numbers[i]);
    }
    if (!start_listening(server, error) || !start_parts(server, error))
        return false;
    uv_timer_init(&server->loop, &server->housekeeping);
    server->housekeeping.data = server;
    uv_timer_start(&server->housekeeping, on_tick, TICK_MILLISECONDS, TICK_MILLISECONDS);
    server_note_activity(server);
    server->last_tick = server->last_active;
    server->flushing = (Task){flush, flushed};
    server->warming = (Task){warm, NULL, never_warm};
    server->warming_key = key_of_kernel("", "", server->config.paths.nvrtc);
    workers_submit(server->pools[POOL_COMPILE], &server->warming, NULL);
    return true;
}

bool loop_run(Server *server) {
    uv_run(&server->loop, UV_RUN_DEFAULT);
    if (workers_abandoned(server->pools[POOL_COMPILE]) || fleet_busy(server->fleet)) {
        cache_flush(server->cache);
        return false;
    }
    for (Pool pool = 0; pool < POOLS; pool++)
        workers_stop(server->pools[pool]);
    fleet_close(server->fleet);
    uv_close((uv_handle_t *)&server->housekeeping, NULL);
    for (size_t i = 0; i < COUNT_OF(server->signals); i++)
        uv_close((uv_handle_t *)&server->signals[i], NULL);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->loop);
    recent_clear(&server->recent);
    cache_flush(server->cache);
    cache_close(server->cache);
    toolchain_free(server->toolchain);
    arena_free(&server->config.arena);
    return true;
}
