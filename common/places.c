#include "common/places.h"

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
#include <sys/vfs.h>
#include <unistd.h>

#include "build_info.h"
#include "common/log.h"
#include "common/table.h"

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

bool places_join(char path[PATH_MAX], const char *dir, const char *name) {
    return dir && snprintf(path, PATH_MAX, "%s/%s", dir, name) < PATH_MAX;
}

bool places_own_dir(char dir[PATH_MAX]) {
    static const char anchor = 0;
    Dl_info info;
    struct link_map *map;
    if (!dladdr1(&anchor, &info, (void **)&map, RTLD_DL_LINKMAP) ||
        !realpath(map->l_name[0] ? map->l_name : "/proc/self/exe", dir))
        return false;
    *strrchr(dir, '/') = '\0';
    return true;
}

bool places_make_dir(const char *path, Error *error) {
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
static bool find_nvrtc_in(Places *places, const char *dir, const char *below) {
    static const char stem[] = "libnvrtc-builtins.so.";
    char folder[PATH_MAX], real[PATH_MAX], pattern[PATH_MAX], name[32];
    glob_t found;
    if (!places_join(folder, dir, below) || !realpath(folder, real) ||
        !places_join(pattern, real, "libnvrtc-builtins.so.[0-9][0-9].[0-9]") ||
        glob(pattern, 0, NULL, &found) != 0)
        return false;
    const char *newest = found.gl_pathv[found.gl_pathc - 1];
    const char *version = strrchr(newest, '/') + sizeof stem;
    snprintf(places->nvrtc_builtins, PATH_MAX, "%s", newest);
    snprintf(places->nvrtc_version, sizeof places->nvrtc_version, "%s", version);
    snprintf(name, sizeof name, "libnvrtc.so.%.2s", version);
    globfree(&found);
    return places_join(places->nvrtc, real, name) && access(places->nvrtc, R_OK) == 0;
}

static void find_nvrtc(Places *places, const char *hint) {
    char own[PATH_MAX];
    const char *chosen = setting("GCD_NVRTC_DIR"), *here = places_own_dir(own) ? own : NULL;
    const char *const candidates[][2] = {
        {chosen, "."},
        {hint, "."},
        {here, "../../nvidia/cu13/lib"}, /* NVIDIA's wheel, beside ours */
        {here, "../nvidia/cu13/lib"},
        {setting("CUDA_HOME"), "lib64"},
        {GCD_CUDA_LIB_DIR, "."},
        {"/usr/local/cuda", "lib64"},
        {"/usr/lib/x86_64-linux-gnu", "."},
    };
    for (size_t i = 0; i < (chosen ? 1 : COUNT_OF(candidates)); i++)
        if (find_nvrtc_in(places, candidates[i][0], candidates[i][1]))
            return;
    places->nvrtc[0] = '\0';
    snprintf(places->nvrtc_version, sizeof places->nvrtc_version, "none");
}

/* Directories */

static bool make_absolute(char path[PATH_MAX], const char *given, Error *error) {
    char cwd[PATH_MAX];
    bool fits = given[0] == '/' ? snprintf(path, PATH_MAX, "%s", given) < PATH_MAX
                                : places_join(path, getcwd(cwd, sizeof cwd), given);
    return fits || error_set(error, ERROR_INVALID, "the path %.100s... is too long", given);
}

/* Anybody can make a name under /tmp first, so one that is not ours alone is refused. */
static bool make_private_dir(char dir[PATH_MAX], const char *parent, Error *error) {
    struct stat status;
    snprintf(dir, PATH_MAX, "%s/gcd-%u", parent, (unsigned)geteuid());
    if (!places_make_dir(dir, error))
        return false;
    if (lstat(dir, &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
        (status.st_mode & 077))
        return error_set(error, ERROR_SYSTEM, "%s is not a directory private to this user", dir);
    return true;
}

/* SQLite's write-ahead log needs shared memory, which network file systems do not give. */
static bool is_usable_for_cache(const char *dir) {
    static const unsigned long nfs = 0x6969, lustre = 0x0bd00bd0, gpfs = 0x47504653;
    Error ignored;
    struct statfs fs;
    if (!places_make_dir(dir, &ignored) || access(dir, W_OK) != 0 || statfs(dir, &fs) != 0)
        return false;
    unsigned long type = (unsigned long)fs.f_type;
    return type != nfs && type != lustre && type != gpfs;
}

static bool find_cache_dir(char dir[PATH_MAX], const char *chosen, Error *error) {
    if (chosen)
        return make_absolute(dir, chosen, error);
    if ((places_join(dir, setting("XDG_CACHE_HOME"), "gcd") ||
         places_join(dir, setting("HOME"), ".cache/gcd")) &&
        is_usable_for_cache(dir))
        return true;
    log_line(LOG_INFO, "no writable local home directory: the cache is under /var/tmp");
    return make_private_dir(dir, "/var/tmp", error);
}

/* The name tells apart what one daemon cannot serve together: builds, NVRTCs and caches. It is
 * under /tmp because a batch job and a login shell see different runtime directories. */
static bool find_socket(Places *places, const char *chosen, Error *error) {
    if (chosen)
        return make_absolute(places->socket, chosen, error);
    char dir[PATH_MAX], name[96];
    uint32_t cache = (uint32_t)table_hash(places->cache_dir, strlen(places->cache_dir));
    snprintf(name, sizeof name, "%s-nvrtc-%s-%08x.sock", GCD_BUILD, places->nvrtc_version, cache);
    return make_private_dir(dir, "/tmp", error) && places_join(places->socket, dir, name);
}

bool places_find(Places *places, PlaceHints hints, Error *error) {
    find_nvrtc(places, hints.nvrtc_dir);
    return find_cache_dir(places->cache_dir,
                          hints.cache_dir ? hints.cache_dir : setting("GCD_CACHE_DIR"), error) &&
           find_socket(places, hints.socket ? hints.socket : setting("GCD_SOCKET"), error);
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

int places_bind(int socket, const char *path) {
    return reach(socket, path, true);
}

int places_connect(int socket, const char *path) {
    return reach(socket, path, false);
}
