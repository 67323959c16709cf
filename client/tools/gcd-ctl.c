/* gcd-ctl: commands that change the daemon or its cache. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "client/lib/daemon.h"
#include "common/cli.h"

static const Usage usage = {
    "gcd-ctl",
    "usage: gcd-ctl stop\n"
    "Controls the compile daemon.\n"
    "\n"
    "  stop   let it finish the compiles in hand, and wait until it has gone; the cache stays\n",
};

typedef struct {
    Arena arena;
    Places places;
} Control;

static void stop(void *context) {
    Control *c = context;
    Request *request = daemon_request(&c->arena, GCD__REQUEST__KIND_STOP);
    if (!daemon_ask(&c->arena, &c->places, NEVER_START, request, GCD__REPLY__KIND_DONE)) {
        puts("no daemon was running");
        return;
    }
    /* A daemon holds its lock to the end. A new one may take it first, so the wait is bounded. */
    enum { PAUSE_MICROSECONDS = 5000, MOST_PAUSES = 12000 };
    int lock = open(arena_format(&c->arena, "%s.lock", c->places.socket), O_RDONLY | O_CLOEXEC);
    int pauses = 0;
    while (lock >= 0 && flock(lock, LOCK_SH | LOCK_NB) != 0 &&
           access(c->places.socket, F_OK) != 0 && ++pauses < MOST_PAUSES)
        usleep(PAUSE_MICROSECONDS);
    if (lock >= 0)
        close(lock);
    puts(pauses < MOST_PAUSES ? "stopped" : "stopping: it is still compiling");
}

int main(int argc, char **argv) {
    static const struct option options[] = {CLI_STANDARD_OPTIONS};
    static Control c;
    cli_next(&usage, argc, argv, options);
    if (optind == argc)
        cli_misuse(&usage, "a command is needed");
    if (strcmp(argv[optind], "stop") != 0 || optind + 1 < argc)
        cli_misuse(&usage, "unknown command '%s'", argv[argc - 1]);

    Error error;
    bool done =
        places_find(&c.places, (PlaceHints){0}, &error) && arena_try(&c.arena, stop, &c, &error);
    arena_free(&c.arena);
    return done ? EXIT_SUCCESS : cli_fail(&usage, error.message);
}
