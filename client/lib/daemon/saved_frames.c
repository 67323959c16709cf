#include "client/lib/daemon/saved_frames.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/settings.h"
#include "common/system/paths.h"

enum { SHARE_OF_CACHE = 10 }; /* they may take one part in this many of the cache's size */

typedef struct {
    Arena arena;
    SavedFrames *frames;
} Search;

static void search(void *context) {
    Search *s = context;
    Arena *arena = &s->arena;
    Paths *paths = NEW(arena, Paths);
    Error error;
    const char *parent = setting_read(arena, SETTING_RESTORE_DIR).text;
    if (!parent && !paths_find(paths, (PathHints){0}, &error))
        arena_raise(arena, &error);
    parent = parent ? parent : paths->cache_dir;
    if (!paths_join(s->frames->dir, parent, arena_format(arena, "frames-%u", (unsigned)geteuid())))
        arena_fail(arena, ERROR_INVALID, "the path %.100s... is too long", parent);
}

static bool find(void (*step)(void *), SavedFrames *frames, Error *error) {
    Search s = {.frames = frames};
    bool is_found = arena_try(&s.arena, step, &s, error);
    arena_free(&s.arena);
    return is_found;
}

static void search_and_measure(void *context) {
    Search *s = context;
    search(s);
    double cache_bytes = setting_read(&s->arena, SETTING_MAX_SIZE).number;
    s->frames->most_bytes = (long long)(cache_bytes / SHARE_OF_CACHE);
}

bool saved_frames_open(SavedFrames *frames, Error *error) {
    return find(search_and_measure, frames, error) && paths_make_dir(frames->dir, error);
}

/* NULL if there is none of this user's, from which nothing would be restored either. */
static DIR *open_own_dir(const char *path) {
    struct stat status;
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    DIR *dir = fstat(fd, &status) == 0 && status.st_uid == geteuid() ? fdopendir(fd) : NULL;
    if (!dir)
        close(fd);
    return dir;
}

bool saved_frames_clear(Error *error) {
    SavedFrames frames;
    if (!find(search, &frames, error))
        return false;
    const char *path = frames.dir;
    DIR *dir = open_own_dir(path);
    if (!dir)
        return true;
    int cause = 0;
    for (const struct dirent *file; (file = readdir(dir));)
        if (unlinkat(dirfd(dir), file->d_name, 0) != 0 && errno != ENOENT && errno != EISDIR)
            cause = errno;
    closedir(dir);
    return !cause || error_set(error, ERROR_SYSTEM, "cannot empty %s: %s", path, strerror(cause));
}
