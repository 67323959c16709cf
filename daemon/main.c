/* gcdd: reads its flags, leaves its parent if asked to, and serves. */
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <sched.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "build_info.h"
#include "common/cli.h"
#include "common/log.h"
#include "common/system/file.h"
#include "daemon/requests/requests.h"
#include "daemon/server/loop.h"

static const Usage usage = {
    "gcdd",
    "usage: gcdd [OPTION]...\n"
    "Compiles graphs for its clients, and keeps the results in a cache that they share.\n"
    "It compiles with NVRTC, and needs no GPU. A client that finds no daemon starts one.\n"
    "Run by hand, it stays in the foreground. A service manager may pass it a listening\n"
    "socket, as sd_listen_fds(3) describes.\n"
    "\n"
    "On SIGTERM, SIGINT or 'gcd-ctl stop' it finishes the compiles in hand, and exits.\n"
    "One that a client started also does so when a client with higher resource limits comes.\n"
    "\n"
    "Options:\n"
    "  --socket PATH       listen here (default: $GCD_SOCKET)\n"
    "  --cache-dir DIR     keep the cache here (default: $GCD_CACHE_DIR)\n"
    "  --nvrtc-dir DIR     look for NVRTC here, unless $GCD_NVRTC_DIR is set\n"
    "  --workers N         compile on N threads (default: $GCD_WORKERS)\n"
    "  --idle-timeout S    stop after S seconds without a client (default: $GCD_IDLE_TIMEOUT)\n"
    "  --detach            go into the background once ready, and log to gcdd.log in the cache\n"
    "                      directory; succeed at once if a daemon already has the socket\n",

    "  GCD_SOCKET           the socket (default: a name under /tmp/gcd-UID)\n"
    "  GCD_CACHE_DIR        the cache's directory (default: ~/.cache/gcd, or /var/tmp/gcd-UID\n"
    "                       if that is unwritable or on a network)\n"
    "  GCD_MAX_SIZE         the cap on the cache's files, such as 500M (default: 5 GiB)\n"
    "  GCD_WORKERS          compile threads (default: the cores that affinity and the cgroup's\n"
    "                       quota allow, from 2 to 16)\n"
    "  GCD_IDLE_TIMEOUT     seconds without a client until it stops; 0 is never (default: 0,\n"
    "                       or 3600 if a client started it)\n"
    "  GCD_DEADLINE         seconds for one kernel or plan, after which that is put in\n"
    "                       quarantine (default: 300)\n"
    "  GCD_GROUP            also serve the members of this group\n"
    "  GCD_REMOTE           a second cache: redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]\n"
    "  GCD_REMOTE_KEY_FILE  the secret that signs remote entries: 32 bytes or more, in a file\n"
    "                       that is closed to other users\n"
    "  GCD_REMOTE_EXPIRY    seconds that a remote entry lasts after it was stored or fetched\n"
    "                       (default: 2592000, which is 30 days)\n"
    "  GCD_REMOTE_TIMEOUT   seconds that a miss waits for the remote cache (default: 2)\n"
    "  GCD_NVRTC_DIR        the directory of libnvrtc.so\n"
    "  GCD_LOG              error, warning, info or debug (default: warning)\n",
};

static const char *from_flag(Config *config, SettingId id, int64_t number) {
    config->settings[id] = (Setting){optarg, (double)number, "flag"};
    return optarg;
}

static bool read_flags(int argc, char **argv, Config *config) {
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
            config->hints.socket = from_flag(config, SETTING_SOCKET, 0);
        else if (flag == 'c')
            config->hints.cache_dir = from_flag(config, SETTING_CACHE_DIR, 0);
        else if (flag == 'n')
            config->hints.nvrtc_dir = optarg;
        else if (flag == 'w')
            from_flag(config, SETTING_WORKERS,
                      cli_integer(&usage, "--workers", optarg, 1, MAX_WORKERS));
        else if (flag == 'i')
            from_flag(config, SETTING_IDLE_TIMEOUT,
                      cli_integer(&usage, "--idle-timeout", optarg, 0, INT_MAX));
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
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC), log = -1;
    if (paths_make_dir(dir, &ignored) && paths_join(path, dir, "gcdd.log"))
        log = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW, 0600);
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDOUT_FILENO);
    dup2(log < 0 ? nothing : log, STDERR_FILENO);
    close(nothing);
    if (log >= 0)
        close(log);
    log_add_stamps();
}

static bool open_server(Server *server, bool *taken, Error *error) {
    const Paths *paths = &server->config.paths;
    if (!address_claim(&server->address, &server->config, taken, error))
        return false;
    if (paths->cache_moved)
        log_line(LOG_WARNING, "the cache is in %s, since %s", paths->cache_dir, paths->cache_moved);
    if (loop_open(server, error))
        return true;
    address_give_up(&server->address);
    return false;
}

/* A detached daemon logs to its file from the start, but a failure to start is for its parent. */
static bool start(Server *server, bool *taken, Error *error) {
    Config *config = &server->config;
    if (server->address.managed) {
        config->hints.socket = server->address.path;
        config->settings[SETTING_SOCKET].origin = "service manager";
    }
    if (sodium_init() < 0)
        return error_set(error, ERROR_SYSTEM, "cannot initialise libsodium");
    if (!config_read(config, error))
        return false;
    if (!server->owns_log)
        return open_server(server, taken, error);
    int parents = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3);
    redirect_to_log(config->paths.cache_dir);
    bool open = chdir("/") == 0 ? open_server(server, taken, error)
                                : error_set(error, ERROR_SYSTEM, "cannot enter the root directory");
    if (!open)
        dup2(parents, STDERR_FILENO);
    close(parents);
    return open;
}

/* Only a new program ends a thread that has hung. It keeps the process and the socket, so clients
 * and service managers notice nothing. Paths among its settings may be relative to `origin`. */
static noreturn void restart(const Server *server, char **argv, const char *origin) {
    if (chdir(origin) != 0)
        log_line(LOG_INFO, "cannot return to %s: %s", origin, strerror(errno));
    if (address_hand_on(&server->address))
        execv("/proc/self/exe", argv);
    log_line(LOG_ERROR, "cannot restart: %s", strerror(errno));
    _exit(EXIT_FAILURE);
}

/* Of what a process inherits. The limits that an administrator has set stay. */
static void shed_inheritance(bool started_by_client) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* a limit on the size of files is then like a full disk */
    signal(SIGCHLD, SIG_DFL); /* if the parent ignored it, a compiler's exit status would be lost */
    umask(077);
    if (started_by_client) {
        ceilings_lift();
        sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){0});
    }
}

/* Left alone, glibc raises both limits as it meets large blocks, and each idle worker then keeps
 * megabytes that malloc_trim() cannot reach. Lower ones would cost NVRTC page faults. */
static void fix_mallocs_limits(void) {
    mallopt(M_TRIM_THRESHOLD, 1 << 20);
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
}

int main(int argc, char **argv) {
    static Server server = {.handle_request = request_handle};
    char here[PATH_MAX];
    const char *origin = getcwd(here, sizeof here) ? here : "/";
    Error error;
    bool taken = false;
    server.owns_log = read_flags(argc, argv, &server.config);
    server.address = address_inherit();
    int parent = server.owns_log && !server.address.inherited ? leave_parent() : -1;
    prctl(PR_SET_NAME, usage.program); /* after a restart it would be "exe" */
    server.started_by_client = getenv(STARTED_BY_CLIENT);
    shed_inheritance(server.started_by_client);
    fix_mallocs_limits();
    bool started = start(&server, &taken, &error);
    if (!started && !(taken && parent >= 0))
        return cli_fail(&usage, error.message);
    if (parent >= 0) {
        file_write(parent, "", 1);
        close(parent);
    }
    if (!started)
        return EXIT_SUCCESS;
    log_line(LOG_INFO, "gcdd %s listens on %s", GCD_VERSION, server.address.path);
    bool freed = loop_run(&server);
    if (server.phase == RESTARTING)
        restart(&server, argv, origin);
    if (!freed)
        _exit(EXIT_SUCCESS);
    return EXIT_SUCCESS;
}
