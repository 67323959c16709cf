/* gcdd: reads its flags, leaves its parent if asked to, and serves. */
#include <fcntl.h>
#include <sched.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "build_info.h"
#include "common/cli.h"
#include "common/file.h"
#include "common/log.h"
#include "daemon/server/server.h"

enum { MAX_WORKERS = 256, USEFUL_WORKERS = 16, MAX_LOG_BYTES = 1 << 20 };

static const Usage usage = {
    "gcdd",
    "usage: gcdd [OPTION]...\n"
    "Compiles graphs for its clients, and keeps the results in a cache that they share.\n"
    "It runs in the foreground until SIGTERM, SIGINT or 'gcd-ctl stop'.\n"
    "\n"
    "  --socket PATH       listen here (default: $GCD_SOCKET, or a name under /tmp/gcd-UID)\n"
    "  --cache-dir DIR     keep the cache here (default: $GCD_CACHE_DIR, or ~/.cache/gcd)\n"
    "  --nvrtc-dir DIR     look for NVRTC here, unless $GCD_NVRTC_DIR is set\n"
    "  --workers N         compile on N threads (default: one for each core, up to 16)\n"
    "  --idle-timeout S    stop after S seconds without a client (default: never)\n"
    "  --detach            go into the background once ready, and log to the cache directory;\n"
    "                      succeed at once if a daemon already has the socket\n",
};

/* NVRTC gains little past 16 threads. */
static int default_workers(void) {
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    return count < 2 ? 2 : count < USEFUL_WORKERS ? count : USEFUL_WORKERS;
}

static bool read_flags(int argc, char **argv, Settings *settings, PlaceHints *hints) {
    static const struct option options[] = {
        {"socket", required_argument, NULL, 's'},
        {"cache-dir", required_argument, NULL, 'c'},
        {"nvrtc-dir", required_argument, NULL, 'n'},
        {"workers", required_argument, NULL, 'w'},
        {"idle-timeout", required_argument, NULL, 'i'},
        {"detach", no_argument, NULL, 'd'},
        CLI_STANDARD_OPTIONS,
    };
    bool detach = false;
    for (int flag; (flag = cli_next(&usage, argc, argv, options)) != -1;) {
        if (flag == 's')
            hints->socket = optarg;
        else if (flag == 'c')
            hints->cache_dir = optarg;
        else if (flag == 'n')
            hints->nvrtc_dir = optarg;
        else if (flag == 'w')
            settings->workers = (int)cli_integer(&usage, "--workers", optarg, 1, MAX_WORKERS);
        else if (flag == 'i')
            settings->idle_seconds =
                (double)cli_integer(&usage, "--idle-timeout", optarg, 0, INT_MAX);
        else
            detach = true;
    }
    if (optind < argc)
        cli_misuse(&usage, "unexpected argument '%s'", argv[optind]);
    return detach;
}

static void close_inherited_files(void) {
    if (syscall(SYS_close_range, 3, ~0u, 0) != 0)
        for (long file = 3, end = sysconf(_SC_OPEN_MAX); file < end && file < 65536; file++)
            close((int)file);
}

/* Returns in the child, with a pipe on which one byte tells the parent that all is well. */
static int leave_parent(void) {
    int ready[2];
    close_inherited_files();
    pid_t child = pipe2(ready, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0) {
        perror("gcdd: cannot fork");
        exit(EXIT_FAILURE);
    }
    if (child > 0) {
        char byte;
        close(ready[1]);
        _exit(read(ready[0], &byte, 1) == 1 ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    close(ready[0]);
    setsid();
    return ready[1];
}

static void redirect_to_log(const char *dir) {
    char path[PATH_MAX];
    Error ignored;
    struct stat old;
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC), log = -1;
    if (places_make_dir(dir, &ignored) && places_join(path, dir, "gcdd.log")) {
        bool large = stat(path, &old) == 0 && old.st_size > MAX_LOG_BYTES;
        log = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (large ? O_TRUNC : 0), 0600);
    }
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDOUT_FILENO);
    dup2(log < 0 ? nothing : log, STDERR_FILENO);
    close(nothing);
    if (log >= 0)
        close(log);
}

/* A detached daemon logs to its file from the start, but a failure to start is for its parent. */
static bool start(Server *server, Settings *settings, PlaceHints hints, bool detached, bool *taken,
                  Error *error) {
    if (sodium_init() < 0)
        return error_set(error, ERROR_SYSTEM, "cannot initialise libsodium");
    if (!places_find(&settings->places, hints, error))
        return false;
    if (!detached)
        return server_open(server, settings, taken, error);
    int parents = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3);
    redirect_to_log(settings->places.cache_dir);
    bool open = chdir("/") == 0 ? server_open(server, settings, taken, error)
                                : error_set(error, ERROR_SYSTEM, "cannot enter the root directory");
    if (!open)
        dup2(parents, STDERR_FILENO);
    close(parents);
    return open;
}

int main(int argc, char **argv) {
    static Server server;
    Settings settings = {.workers = default_workers()};
    PlaceHints hints = {0};
    Error error;
    bool taken = false;
    int parent = read_flags(argc, argv, &settings, &hints) ? leave_parent() : -1;
    umask(077);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL); /* if the parent ignored it, a compiler's exit status would be lost */
    bool started = start(&server, &settings, hints, parent >= 0, &taken, &error);
    if (!started && !(taken && parent >= 0))
        return cli_fail(&usage, error.message);
    if (parent >= 0) {
        file_write(parent, "", 1);
        close(parent);
    }
    if (started) {
        log_line(LOG_INFO, "gcdd %s listens on %s", GCD_VERSION, settings.places.socket);
        server_run(&server);
    }
    return EXIT_SUCCESS;
}
