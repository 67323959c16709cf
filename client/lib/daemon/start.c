#include "client/lib/daemon/start.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/lib/daemon/wait.h"
#include "common/settings.h"
#include "common/system/ceilings.h"

/* Beside the tools and in a build directory; in the wheel; under an installation's prefix. */
static const char *find_program(char path[PATH_MAX]) {
    static const char *const nearby[] = {"gcdd", "bin/gcdd", "../bin/gcdd", "../../bin/gcdd"};
    char own[PATH_MAX];
    for (size_t i = 0; i < COUNT_OF(nearby) && paths_own_dir(own); i++)
        if (paths_join(path, own, nearby[i]) && access(path, X_OK) == 0)
            return path;
    return "gcdd";
}

/* This process's, and a mark. The caller frees it. */
static char **new_environment(void) {
    size_t count = 0;
    while (environ && environ[count])
        count++;
    char **variables = calloc(count + 2, sizeof *variables);
    for (size_t i = 0; variables && i <= count; i++)
        variables[i] = i < count ? environ[i] : STARTED_BY_CLIENT "=1";
    return variables;
}

static int spawn(char **words, int messages, pid_t *child) {
    char **variables = new_environment();
    if (!variables)
        return ENOMEM;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, messages, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    int cause = posix_spawnp(child, words[0], &actions, NULL, words, variables);
    posix_spawn_file_actions_destroy(&actions);
    free(variables);
    return cause;
}

/* If this process ignores SIGCHLD the status is lost, and the connection will tell instead. */
static bool has_ended(pid_t child, int *status) {
    return waitpid(child, status, WNOHANG) != 0;
}

/* To kill it leaves alone the daemon that it has forked, which may yet come to serve. */
static bool await_end(pid_t child, int *status, double seconds, double *waited, Error *error) {
    enum { MOST_PAUSES = 100 };
    bool goes_on = true;
    while (goes_on && *waited < seconds) {
        if (has_ended(child, status))
            return true;
        goes_on = wait_briefly(WAIT_FOR_NOTHING, 1e-3, waited, error);
    }
    kill(child, SIGKILL);
    for (int pauses = 0; pauses < MOST_PAUSES && !has_ended(child, NULL); pauses++)
        usleep(1000);
    return goes_on;
}

/* The daemon reads the other settings from the environment that it inherits. */
bool start_daemon(const Paths *paths, double seconds, double *waited, Error *error) {
    char program[PATH_MAX], nvrtc[PATH_MAX];
    const char *words[9] = {find_program(program), "--detach", "--socket", paths->socket};
    const char **more = &words[4];
    if (!setting_variable(setting_name(SETTING_IDLE_TIMEOUT))) {
        *more++ = "--idle-timeout";
        *more++ = "3600";
    }
    if (paths->nvrtc[0]) {
        *more++ = "--nvrtc-dir";
        *more = dirname(memcpy(nvrtc, paths->nvrtc, sizeof nvrtc));
    }
    int messages[2], status = 0;
    pid_t child;
    if (pipe2(messages, O_CLOEXEC | O_NONBLOCK) != 0)
        return error_set(error, ERROR_DAEMON, "cannot start gcdd: %s", strerror(errno));
    int cause = spawn((char **)words, messages[1], &child);
    close(messages[1]);
    bool goes_on = cause || await_end(child, &status, seconds, waited, error);
    char said[1024] = "";
    ssize_t length = read(messages[0], said, sizeof said - 1);
    close(messages[0]);
    if (length > 0 && said[length - 1] == '\n')
        said[length - 1] = '\0';
    /* One that ended without a word was killed, and the next may fare better. */
    if (cause || (status && length > 0))
        return error_set(error, ERROR_DAEMON, "cannot start %s: %s", words[0],
                         cause ? strerror(cause) : said);
    return goes_on;
}
