/* Starting the daemon that belongs to this library. */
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

#include "client/lib/daemon.h"
#include "common/settings.h"

/* Beside the tools and in a build directory; in the wheel; under an installation's prefix. */
static const char *find_program(char path[PATH_MAX]) {
    static const char *const nearby[] = {"gcdd", "bin/gcdd", "../bin/gcdd", "../../bin/gcdd"};
    char own[PATH_MAX];
    for (size_t i = 0; i < COUNT_OF(nearby) && places_own_dir(own); i++)
        if (places_join(path, own, nearby[i]) && access(path, X_OK) == 0)
            return path;
    return "gcdd";
}

static int spawn(char **words, int messages, pid_t *child) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, messages, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    int cause = posix_spawnp(child, words[0], &actions, &attributes, words, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return cause;
}

/* The daemon reads the other settings from the environment that it inherits. */
bool daemon_start(const Places *places, Error *error) {
    char program[PATH_MAX], nvrtc[PATH_MAX];
    const char *words[9] = {find_program(program), "--detach", "--socket", places->socket};
    const char **more = &words[4];
    if (!setting_variable(setting_name(SETTING_IDLE_TIMEOUT))) {
        *more++ = "--idle-timeout";
        *more++ = "3600";
    }
    if (places->nvrtc[0]) {
        *more++ = "--nvrtc-dir";
        *more = dirname(memcpy(nvrtc, places->nvrtc, sizeof nvrtc));
    }
    int messages[2], status = 0;
    pid_t child;
    if (pipe2(messages, O_CLOEXEC | O_NONBLOCK) != 0)
        return error_set(error, ERROR_DAEMON, "cannot start gcdd: %s", strerror(errno));
    int cause = spawn((char **)words, messages[1], &child);
    close(messages[1]);
    /* If this process ignores SIGCHLD the status is lost, and the connection will tell instead. */
    while (!cause && waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    char said[1024] = "";
    ssize_t length = read(messages[0], said, sizeof said - 1);
    close(messages[0]);
    if (length > 0 && said[length - 1] == '\n')
        said[length - 1] = '\0';
    /* One that ended without a word was killed, and the next may fare better. */
    if (cause || (status && length > 0))
        return error_set(error, ERROR_DAEMON, "cannot start %s: %s", words[0],
                         cause ? strerror(cause) : said);
    return true;
}
