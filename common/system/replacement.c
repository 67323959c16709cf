#include "common/system/replacement.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

static bool fail(Replacement *r, Error *error) {
    error_set(error, ERROR_SYSTEM, "%s", strerror(errno));
    replacement_abandon(r);
    return false;
}

/* A link is followed, and the old file's permissions are kept. */
bool replacement_open(Replacement *r, const char *path, Error *error) {
    struct stat old;
    uint64_t name;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return (r->file = fopen(path, "we")) || fail(r, error);
    snprintf(r->path, sizeof r->path, "%s", path);
    if ((exists ? access(path, W_OK) != 0 || !realpath(path, r->path) : errno != ENOENT) ||
        getrandom(&name, sizeof name, 0) < 0)
        return fail(r, error);
    const char *slash = strrchr(r->path, '/');
    snprintf(r->temporary, sizeof r->temporary, "%.*s.gcd-%016" PRIx64,
             slash ? (int)(slash + 1 - r->path) : 0, r->path, name);
    r->file = fopen(r->temporary, "wxe");
    if (r->file && exists)
        fchmod(fileno(r->file), old.st_mode & 0777);
    return r->file || fail(r, error);
}

bool replacement_commit(Replacement *r, Error *error) {
    if (fflush(r->file) != 0 || ferror(r->file) || (r->temporary[0] && fsync(fileno(r->file)) != 0))
        return fail(r, error);
    int closed = fclose(r->file);
    r->file = NULL;
    if (closed != 0 || (r->temporary[0] && rename(r->temporary, r->path) != 0))
        return fail(r, error);
    r->temporary[0] = '\0';
    return true;
}

void replacement_abandon(Replacement *r) {
    if (r->file)
        fclose(r->file);
    if (r->temporary[0])
        unlink(r->temporary);
    r->file = NULL;
    r->temporary[0] = '\0';
}
