#include "daemon/workers/quarantine.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/log.h"
#include "common/system/file.h"

enum { TERM_SECONDS = 24 * 60 * 60, SIGNAL_STACK_BYTES = 64 << 10 };

/* A signal's handler can reach nothing but globals. */
static const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP};
static struct sigaction earlier[COUNT_OF(crashes)];
/* The second is for when the cache's disk is full or read-only. */
static char dirs[2][PATH_MAX + 16];
static char suffix[16]; /* of a file's name, after its key: a hash of the ceilings */
static _Thread_local const Key *volatile suspect;

typedef char Path[sizeof dirs[0] + sizeof(Key) + sizeof suffix];

static const char *path_of(Path path, const char *dir, const Key *key) {
    stpcpy(stpcpy(stpcpy(stpcpy(path, dir), "/"), key->hex), suffix);
    return path;
}

/* Safe in a signal's handler. */
static void confine(const Key *key) {
    Path path;
    for (size_t i = 0; i < COUNT_OF(dirs); i++) {
        mkdir(dirs[i], 0700);
        int file = open(path_of(path, dirs[i], key),
                        O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (file >= 0) {
            close(file);
            return;
        }
    }
}

/* A signal that another process has sent says nothing about what was being compiled. */
static void on_crash(int number, siginfo_t *info, void *context) {
    static const char news[] = "gcd: error: a compiler crashed; now in quarantine: ";
    (void)context;
    bool is_fault = info->si_code > 0;
    if (suspect && (is_fault || info->si_pid == getpid())) {
        char line[sizeof news + sizeof(Key)];
        confine(suspect);
        stpcpy(stpcpy(stpcpy(line, news), suspect->hex), "\n");
        file_write(STDERR_FILENO, line, strlen(line));
    }
    for (size_t i = 0; i < COUNT_OF(crashes); i++)
        if (crashes[i] == number)
            sigaction(number, &earlier[i], NULL);
    if (!is_fault || number == SIGTRAP) /* any other fault comes again by itself */
        raise(number);
}

void quarantine_set_up(const Paths *paths, const Ceilings *ceilings) {
    Key hash = key_of_bytes(&(Bytes){sizeof *ceilings, (uint8_t *)ceilings}, 1);
    snprintf(suffix, sizeof suffix, ".%.8s", hash.hex);
    snprintf(dirs[0], sizeof dirs[0], "%s/quarantine", paths->cache_dir);
    snprintf(dirs[1], sizeof dirs[1], "%s.quarantine", paths->socket);
    if (paths_make_dir(paths->cache_dir, &(Error){0}))
        mkdir(dirs[0],
              0700); /* an empty file needs no block of a full disk, and a directory does */
    struct sigaction action = {.sa_sigaction = on_crash, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    for (size_t i = 0; i < COUNT_OF(crashes); i++)
        sigaction(crashes[i], &action, &earlier[i]);
}

/* The handler needs a stack of its own, since the crash may be the overflow of the thread's. */
void quarantine_suspect(const Key *key) {
    static _Thread_local char stack[SIGNAL_STACK_BYTES];
    stack_t current;
    if (key && sigaltstack(NULL, &current) == 0 && (current.ss_flags & SS_DISABLE))
        sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    suspect = key;
}

void quarantine_overdue(const Key *key, double deadline, Error *error) {
    confine(key);
    error_set(error, ERROR_COMPILER,
              "it was not compiled within GCD_DEADLINE, %g seconds, and is in quarantine as %s",
              deadline, key->hex);
    log_line(LOG_ERROR, "a compile has hung: %s", error->message);
}

static bool is_confined(const char *path) {
    struct stat file;
    if (stat(path, &file) != 0)
        return false;
    bool expired = time(NULL) - file.st_mtime > TERM_SECONDS;
    if (expired)
        unlink(path);
    return !expired;
}

bool quarantine_holds(const Key *key) {
    Path path;
    return is_confined(path_of(path, dirs[0], key)) || is_confined(path_of(path, dirs[1], key));
}

void quarantine_check(Arena *arena, const Key *key) {
    if (quarantine_holds(key))
        arena_fail(arena, ERROR_COMPILER,
                   "the graph has crashed or hung the compiler, and is in quarantine for a day; "
                   "'gcd-ctl evict %.12s' lifts that",
                   key->hex);
}

/* It counts only what binds this daemon. Every daemon's files expire here, and are lifted. */
static size_t visit(const char *prefix, bool lifting) {
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(dirs); i++) {
        DIR *dir = opendir(dirs[i]);
        for (const struct dirent *file; dir && (file = readdir(dir));) {
            char path[PATH_MAX];
            size_t digits = strspn(file->d_name, "0123456789abcdef");
            if (digits == 2 * KEY_BYTES && !strncmp(file->d_name, prefix, strlen(prefix)) &&
                paths_join(path, dirs[i], file->d_name) && is_confined(path) &&
                (!lifting || unlink(path) == 0))
                count += !strcmp(file->d_name + digits, suffix);
        }
        if (dir)
            closedir(dir);
    }
    return count;
}

size_t quarantine_count(void) {
    return visit("", false);
}

size_t quarantine_lift(const char *prefix) {
    return visit(prefix, true);
}
