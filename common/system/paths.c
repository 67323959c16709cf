#include "common/system/paths.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "build_info.h"
#include "common/settings.h"
#include "common/system/mounts.h"
#include "common/table.h"

bool paths_join(char path[PATH_MAX], const char *dir, const char *name) {
    return dir && snprintf(path, PATH_MAX, "%s/%s", dir, name) < PATH_MAX;
}

bool paths_own_dir(char dir[PATH_MAX]) {
    static const char anchor = 0;
    Dl_info info;
    struct link_map *map;
    if (!dladdr1(&anchor, &info, (void **)&map, RTLD_DL_LINKMAP) ||
        !realpath(map->l_name[0] ? map->l_name : "/proc/self/exe", dir))
        return false;
    *strrchr(dir, '/') = '\0';
    return true;
}

bool paths_make_dir(const char *path, Error *error) {
    char partial[PATH_MAX];
    for (size_t end = 1; end <= strlen(path); end++) {
        if (path[end] != '/' && path[end] != '\0')
            continue;
        snprintf(partial, sizeof partial, "%.*s", (int)end, path);
        if (mkdir(partial, 0700) != 0 && errno != EEXIST)
            return error_set(error, ERROR_SYSTEM, "cannot make %s: %s", partial, strerror(errno));
    }
    return true;
}

/* NVRTC */

/* The name of the builtins library gives NVRTC's version without the cost of loading it. */
static bool find_nvrtc_in(Paths *paths, const char *dir, const char *below) {
    static const char stem[] = "libnvrtc-builtins.so.";
    char folder[PATH_MAX], real[PATH_MAX], pattern[PATH_MAX], name[32];
    glob_t found;
    if (!paths_join(folder, dir, below) || !realpath(folder, real) ||
        !paths_join(pattern, real, "libnvrtc-builtins.so.[0-9][0-9].[0-9]") ||
        glob(pattern, 0, NULL, &found) != 0)
        return false;
    const char *newest = found.gl_pathv[found.gl_pathc - 1];
    const char *version = strrchr(newest, '/') + sizeof stem;
    snprintf(paths->nvrtc_builtins, PATH_MAX, "%s", newest);
    snprintf(paths->nvrtc_version, sizeof paths->nvrtc_version, "%s", version);
    snprintf(name, sizeof name, "libnvrtc.so.%.2s", version);
    globfree(&found);
    return paths_join(paths->nvrtc, real, name) && access(paths->nvrtc, R_OK) == 0;
}

static void find_nvrtc(Paths *paths, const char *hint) {
    char own[PATH_MAX];
    const char *chosen = setting_variable("GCD_NVRTC_DIR"), *here = paths_own_dir(own) ? own : NULL;
    const char *const candidates[][2] = {
        {chosen, "."},
        {hint, "."},
        {here, "../../nvidia/cu13/lib"}, /* NVIDIA's wheel, beside ours */
        {here, "../nvidia/cu13/lib"},
        {here, "../../nvidia/cuda_nvrtc/lib"}, /* the same, for CUDA 12 */
        {here, "../nvidia/cuda_nvrtc/lib"},
        {setting_variable("CUDA_HOME"), "lib64"},
        {GCD_CUDA_LIB_DIR, "."},
        {"/usr/local/cuda", "lib64"},
        {"/usr/lib/x86_64-linux-gnu", "."},
    };
    for (size_t i = 0; i < (chosen ? 1 : COUNT_OF(candidates)); i++)
        if (find_nvrtc_in(paths, candidates[i][0], candidates[i][1]))
            return;
    paths->nvrtc[0] = '\0';
    snprintf(paths->nvrtc_version, sizeof paths->nvrtc_version, "none");
}

/* Directories */

static bool make_absolute(char path[PATH_MAX], const char *given, Error *error) {
    char cwd[PATH_MAX];
    bool fits = given[0] == '/' ? snprintf(path, PATH_MAX, "%s", given) < PATH_MAX
                                : paths_join(path, getcwd(cwd, sizeof cwd), given);
    return fits || error_set(error, ERROR_INVALID, "the path %.100s... is too long", given);
}

/* Anybody can make a name under /tmp first, so one that is not ours alone is refused. */
static bool make_private_dir(char dir[PATH_MAX], const char *parent, Error *error) {
    struct stat status;
    snprintf(dir, PATH_MAX, "%s/gcd-%u", parent, (unsigned)geteuid());
    if (mounts_is_network(dir))
        return error_set(error, ERROR_SYSTEM, "%s is on a network file system", parent);
    if (!paths_make_dir(dir, error))
        return false;
    if (lstat(dir, &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
        (status.st_mode & 077))
        return error_set(error, ERROR_SYSTEM, "%s is not a directory private to this user", dir);
    return access(dir, W_OK) == 0 ||
           error_set(error, ERROR_SYSTEM, "cannot write to %s: %s", dir, strerror(errno));
}

static bool make_local_dir(char dir[PATH_MAX], Error *error) {
    Error ignored;
    return make_private_dir(dir, "/tmp", error) || make_private_dir(dir, "/var/tmp", &ignored) ||
           make_private_dir(dir, "/dev/shm", &ignored);
}

static bool find_cache_dir(Paths *paths, const char *chosen, Error *error) {
    char *dir = paths->cache_dir;
    Error ignored;
    if (chosen && !make_absolute(dir, chosen, error))
        return false;
    if (!chosen && !paths_join(dir, setting_variable("XDG_CACHE_HOME"), "gcd") &&
        !paths_join(dir, setting_variable("HOME"), ".cache/gcd"))
        paths->cache_moved = "there is no home directory";
    else if (mounts_is_network(dir))
        paths->cache_moved = chosen ? "the chosen directory is on a network file system"
                                    : "the home directory is on a network file system";
    else if (!chosen && (!paths_make_dir(dir, &ignored) || access(dir, W_OK) != 0))
        paths->cache_moved = "the home directory is not writable";
    else
        return true;
    return make_private_dir(dir, "/var/tmp", error) || make_local_dir(dir, &ignored);
}

/* The name tells apart what one daemon cannot serve together: builds, NVRTCs and caches. It is
 * under /tmp because a batch job and a login shell see different runtime directories. */
static bool find_socket(Paths *paths, const char *chosen, Error *error) {
    if (chosen)
        return make_absolute(paths->socket, chosen, error);
    char dir[PATH_MAX], name[96];
    uint32_t cache = (uint32_t)table_hash(paths->cache_dir, strlen(paths->cache_dir));
    snprintf(name, sizeof name, "%s-nvrtc-%s-%08x.sock", GCD_BUILD, paths->nvrtc_version, cache);
    return make_local_dir(dir, error) && paths_join(paths->socket, dir, name);
}

bool paths_find(Paths *paths, PathHints hints, Error *error) {
    const char *socket = hints.socket ? hints.socket : setting_variable("GCD_SOCKET");
    const char *cache = hints.cache_dir ? hints.cache_dir : setting_variable("GCD_CACHE_DIR");
    paths->is_default = !socket && !cache;
    paths->cache_moved = NULL;
    find_nvrtc(paths, hints.nvrtc_dir);
    return find_cache_dir(paths, cache, error) && find_socket(paths, socket, error);
}

bool paths_choose_spare(Paths *paths, Error *error) {
    char usual[PATH_MAX];
    paths->is_default = false;
    if (!find_socket(paths, NULL, error))
        return false;
    memcpy(usual, paths->socket, sizeof usual);
    snprintf(paths->socket, sizeof paths->socket, "%.4000s.spare", usual);
    return true;
}

/* Sockets */

/* An address holds 107 bytes. A longer path is reached through a descriptor of its directory. */
static int reach(int socket, const char *path, bool listening) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const int room = sizeof address.sun_path;
    int dir_fd = -1, result = -1;
    if (snprintf(address.sun_path, room, "%s", path) >= room) {
        char dir[PATH_MAX];
        const char *name = strrchr(path, '/');
        snprintf(dir, sizeof dir, "%.*s", (int)(name - path), path);
        dir_fd = open(dir, O_PATH | O_DIRECTORY | O_CLOEXEC);
        if (dir_fd < 0)
            return -1;
        if (snprintf(address.sun_path, room, "/proc/self/fd/%d%s", dir_fd, name) >= room)
            address.sun_path[0] = '\0';
    }
    errno = ENAMETOOLONG;
    if (address.sun_path[0])
        result = listening ? bind(socket, (struct sockaddr *)&address, sizeof address)
                           : connect(socket, (struct sockaddr *)&address, sizeof address);
    int cause = errno;
    if (dir_fd >= 0)
        close(dir_fd);
    errno = cause;
    return result;
}

int paths_bind(int socket, const char *path) {
    return reach(socket, path, true);
}

int paths_connect(int socket, const char *path) {
    return reach(socket, path, false);
}
