#include "client/lib/daemon/dump.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "client/lib/daemon/ask.h"
#include "common/log.h"
#include "common/settings.h"
#include "common/system/replacement.h"
#include "common/text.h"

static const char word_letters[] = "abcdefghijklmnopqrstuvwxyz0123456789_ ";

typedef struct {
    Arena arena;
    const Paths *paths;
    Request request;
    const char *root, *key, *folder;
    int stages, kernels;
} Dump;

static void make_folders(Dump *d) {
    char *path = arena_format(&d->arena, "%s/", d->folder);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) != 0 && errno != EEXIST)
            arena_fail(&d->arena, ERROR_SYSTEM, "%s: %s", path, strerror(errno));
        *slash = '/';
    }
}

/* The name comes from the daemon, so only its plain letters reach the path. */
static const char *file_name(Dump *d, const char *heading) {
    char *name = arena_copy(&d->arena, heading, strspn(heading, word_letters));
    for (char *space; (space = strchr(name, ' '));)
        *space = '-';
    if (!strcmp(name, "kernel"))
        return arena_format(&d->arena, "kernel-%d.cu", d->kernels++);
    if (strstr(name, "picture"))
        return *name == 'b' ? "backward-fusion.dot" : "fusion.dot";
    if (!strcmp(name, "graph") || !strcmp(name, "plan"))
        return *name == 'g' ? "graph.gcd" : "plan.txt";
    return arena_format(&d->arena, "%02d-%s.txt", ++d->stages, name);
}

static void write_section(Dump *d, const char *heading, const char *end) {
    const char *path = arena_format(&d->arena, "%s/%s", d->folder, file_name(d, heading));
    const char *body = memchr(heading, '\n', (size_t)(end - heading));
    body = body ? body + 1 : end;
    Replacement *section = NEW(&d->arena, Replacement);
    Error error;
    if (replacement_open(section, path, &error))
        fwrite(body, 1, (size_t)(end - body), section->file);
    if (!section->file || !replacement_commit(section, &error))
        arena_fail(&d->arena, ERROR_SYSTEM, "%s: %s", path, error.message);
}

static void write_dump(void *context) {
    static const char mark[] = "\n== ";
    Dump *d = context;
    size_t digits = strspn(d->key, word_letters);
    d->folder = arena_format(&d->arena, "%s/%.*s", d->root, digits < 12 ? (int)digits : 12, d->key);
    make_folders(d);
    d->request.kind_case = GCD__REQUEST__KIND_DUMP;
    const char *text = arena_format(
        &d->arena, "\n%s",
        daemon_ask(&d->arena, d->paths, START_IF_ABSENT, &d->request, GCD__REPLY__KIND_TEXT)->text);
    for (const char *at = strstr(text, mark), *next; at; at = next) {
        next = strstr(at + 1, mark);
        write_section(d, at + strlen(mark), next ? next : at + strlen(at));
    }
}

void dump_if_asked(Arena *arena, const Paths *paths, const Request *request, const char *key) {
    Dump d = {{0}, paths, *request, setting_variable("GCD_DUMP"), key};
    Error error;
    bool failed = d.root && !arena_try(&d.arena, write_dump, &d, &error);
    arena_free(&d.arena);
    if (failed && error.code == ERROR_INTERRUPTED)
        arena_raise(arena, &error);
    if (failed)
        log_line(LOG_WARNING, "GCD_DUMP: %s", error.message);
}
