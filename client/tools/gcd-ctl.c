/* gcd-ctl: commands that change the daemon or its cache. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "client/lib/daemon/ask.h"
#include "client/lib/daemon/saved_frames.h"
#include "common/bundle.h"
#include "common/cli.h"
#include "common/system/replacement.h"

static const Usage usage = {
    "gcd-ctl",
    "usage: gcd-ctl COMMAND\n"
    "Controls the compile daemon and its cache.\n"
    "All commands but export are for the user that the daemon runs as, and root.\n"
    "All but stop start a daemon if none runs. It finds the daemon as gcd-stat does.\n"
    "\n"
    "Commands:\n"
    "  stop          let it finish the compiles in hand, and wait until it has gone\n"
    "  zero          reset the counters, those of jobs included\n"
    "  clear         drop every entry and your own saved frames, and lift every quarantine\n"
    "  evict KEY     drop one entry, or lift one quarantine; the start of a key will do\n"
    "  verify        check every entry against its checksums, and drop the damaged ones\n"
    "  export FILE   write the entries to a bundle; FILE may be '-'. A failed export leaves\n"
    "                the old file as it was\n"
    "  import FILE   add a bundle's entries. They are code: take only bundles that you trust\n"
    "\n"
    "Environment:\n"
    "  GCD_RESTORE_DIR  where clear finds your saved frames (default: the cache's directory)\n"
    "\n"
    "Options:\n",
};

typedef struct {
    Arena arena;
    Paths paths;
    char *argument;
    FILE *file;
    char cursor[64]; /* the key up to which the cache has been scanned */
    unsigned sound, damaged;
    bool finished; /* a command is called until it says so, each time with an empty arena */
} Control;

static Replacement exported; /* a signal's handler can reach nothing but globals */

static void order(Control *c, const Request *request) {
    daemon_ask(&c->arena, &c->paths, START_IF_ABSENT, request, GCD__REPLY__KIND_DONE);
}

/* A daemon holds its lock to the end. */
static bool wait_for_lock(int lock) {
    enum { PAUSE_MICROSECONDS = 5000, MOST_PAUSES = 12000 };
    int pauses = 0;
    while (lock >= 0 && flock(lock, LOCK_SH | LOCK_NB) != 0 && ++pauses < MOST_PAUSES)
        usleep(PAUSE_MICROSECONDS);
    return pauses < MOST_PAUSES;
}

static void stop(Control *c) {
    const char *socket = daemon_find(&c->arena, &c->paths);
    if (!socket) {
        puts("no daemon was running");
        return;
    }
    int lock = open(arena_format(&c->arena, "%s.lock", socket), O_RDONLY | O_CLOEXEC);
    daemon_ask(&c->arena, &c->paths, NEVER_START,
               daemon_request(&c->arena, GCD__REQUEST__KIND_STOP), GCD__REPLY__KIND_DONE);
    puts(lock < 0              ? "stopping"
         : wait_for_lock(lock) ? "stopped"
                               : "stopping: it is still compiling");
}

static void zero(Control *c) {
    order(c, daemon_request(&c->arena, GCD__REQUEST__KIND_ZERO));
}

/* The frames come first: a user whom the daemon refuses may still drop those. */
static void clear(Control *c) {
    Error error;
    if (!saved_frames_clear(&error))
        arena_raise(&c->arena, &error);
    order(c, daemon_request(&c->arena, GCD__REQUEST__KIND_CLEAR));
}

static void evict(Control *c) {
    Request *request = daemon_request(&c->arena, GCD__REQUEST__KIND_EVICT);
    request->evict = c->argument;
    order(c, request);
}

static const Gcd__Slice *scan(Control *c, Gcd__Request__KindCase kind) {
    Request *request = daemon_request(&c->arena, kind);
    request->export_after = c->cursor;
    const Gcd__Slice *slice =
        daemon_ask(&c->arena, &c->paths, START_IF_ABSENT, request, GCD__REPLY__KIND_SLICE)->slice;
    snprintf(c->cursor, sizeof c->cursor, "%s", slice->last_key);
    c->sound += slice->sound;
    c->damaged += slice->damaged;
    c->finished = !*c->cursor;
    return slice;
}

static void verify(Control *c) {
    scan(c, GCD__REQUEST__KIND_VERIFY_AFTER);
    if (c->finished)
        printf("%u sound, %u damaged and dropped\n", c->sound, c->damaged);
}

static void leave_no_draft(int number) {
    unlink(exported.temporary);
    signal(number, SIG_DFL);
    raise(number);
}

static FILE *open_export(Control *c) {
    static const int ends[] = {SIGHUP, SIGINT, SIGTERM};
    Error error;
    signal(SIGXFSZ, SIG_IGN); /* a limit on the size of files is then like a full disk */
    if (!strcmp(c->argument, "-"))
        return stdout;
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        if (signal(ends[i], leave_no_draft) == SIG_IGN)
            signal(ends[i], SIG_IGN);
    if (!replacement_open(&exported, c->argument, &error))
        arena_raise(&c->arena, &error);
    return exported.file;
}

static void export(Control *c) {
    const Gcd__Slice *slice = scan(c, GCD__REQUEST__KIND_EXPORT_AFTER);
    if (!c->file)
        bundle_write_start(&c->arena, c->file = open_export(c));
    if (slice->entry.len)
        bundle_write(&c->arena, c->file, slice->entry);
    if (!c->finished)
        return;
    bundle_write(&c->arena, c->file, (Bytes){0});
    FILE *news = c->file == stdout ? stderr : stdout;
    Error error;
    if (exported.file && !replacement_commit(&exported, &error))
        arena_raise(&c->arena, &error);
    fprintf(news, "%u exported, %u damaged and left out\n", c->sound, c->damaged);
}

static FILE *open_import(Control *c) {
    FILE *file = strcmp(c->argument, "-") ? fopen(c->argument, "re") : stdin;
    if (!file)
        arena_fail(&c->arena, ERROR_SYSTEM, "%s", strerror(errno));
    return file;
}

static void import(Control *c) {
    if (!c->file)
        bundle_read_start(&c->arena, c->file = open_import(c));
    Request *request = daemon_request(&c->arena, GCD__REQUEST__KIND_IMPORT_ENTRY);
    request->import_entry = bundle_read(&c->arena, c->file);
    c->finished = !request->import_entry.len;
    if (c->finished) {
        printf("%u imported\n", c->sound);
    } else {
        order(c, request);
        c->sound++;
    }
}

static const struct Command {
    const char *name;
    void (*step)(Control *c);
    const char *argument;
} commands[] = {
    {"stop", stop},
    {"zero", zero},
    {"clear", clear},
    {"evict", evict, "key"},
    {"verify", verify},
    {"export", export, "file"},
    {"import", import, "file"},
};

static const struct Command *read_command(int argc, char **argv) {
    static const struct option options[] = {CLI_STANDARD_OPTIONS};
    cli_next(&usage, argc, argv, options);
    if (optind == argc)
        cli_misuse(&usage, "a command is needed");
    for (const struct Command *command = commands; command < commands + COUNT_OF(commands);
         command++) {
        if (strcmp(command->name, argv[optind]) != 0)
            continue;
        if (argc - optind != (command->argument ? 2 : 1))
            cli_misuse(&usage, "%s takes %s %s", command->name, command->argument ? "one" : "no",
                       command->argument ? command->argument : "argument");
        return command;
    }
    cli_misuse(&usage, "unknown command '%s'", argv[optind]);
}

typedef struct {
    const struct Command *command;
    Control *control;
} Turn;

static void take_turn(void *context) {
    const Turn *turn = context;
    turn->control->finished = true;
    turn->command->step(turn->control);
}

int main(int argc, char **argv) {
    static Control c;
    const struct Command *command = read_command(argc, argv);
    c.argument = argv[optind + 1];

    Error error;
    bool done = paths_find(&c.paths, (PathHints){0}, &error);
    while (done && !c.finished) {
        done = arena_try(&c.arena, take_turn, &(Turn){command, &c}, &error);
        arena_free(&c.arena);
    }
    replacement_abandon(&exported);
    if (done)
        return cli_flush(&error) ? EXIT_SUCCESS : cli_fail(&usage, error.message);
    if (c.sound)
        error_wrap(&error, "after %u sound entr%s", c.sound, c.sound == 1 ? "y" : "ies");
    if (c.argument)
        error_wrap(&error, "cannot %s %s", command->name, c.argument);
    return cli_fail(&usage, error.message);
}
