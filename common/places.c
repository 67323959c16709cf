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
#include "common/settings.h"
#include "common/table.h"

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
    const char *chosen = setting_variable("GCD_NVRTC_DIR"),
               *here = places_own_dir(own) ? own : NULL;
    const char *const candidates[][2] = {
        {chosen, "."},
        {hint, "."},
        {here, "../../nvidia/cu13/lib"}, /* NVIDIA's wheel, beside ours */
        {here, "../nvidia/cu13/lib"},
        {setting_variable("CUDA_HOME"), "lib64"},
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
    return access(dir, W_OK) == 0 ||
           error_set(error, ERROR_SYSTEM, "cannot write to %s: %s", dir, strerror(errno));
}

static bool make_local_dir(char dir[PATH_MAX], Error *error) {
    Error ignored;
    return make_private_dir(dir, "/tmp", error) || make_private_dir(dir, "/var/tmp", &ignored) ||
           make_private_dir(dir, "/dev/shm", &ignored);
}

/* SQLite's write-ahead log needs shared memory, which network file systems do not give. The
 * directory need not exist yet. */
static bool is_on_network(const char *dir) {
    static const uint32_t types[] = {
        0x6969 /* NFS */,        0x0bd00bd0 /* Lustre */, 0x47504653 /* GPFS */,
        0x19830326 /* BeeGFS */, 0x00c36400 /* Ceph */,   0xff534d42 /* CIFS */,
        0xfe534d42 /* SMB2 */,
    };
    char path[PATH_MAX];
    struct statfs fs;
    snprintf(path, sizeof path, "%s", dir);
    while (statfs(path, &fs) != 0) {
        char *slash = strrchr(path, '/');
        if (!slash || slash == path)
            return false;
        *slash = '\0';
    }
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if ((uint32_t)fs.f_type == types[i])
            return true;
    return false;
}

static bool find_cache_dir(Places *places, const char *chosen, Error *error) {
    char *dir = places->cache_dir;
    Error ignored;
    if (chosen && !make_absolute(dir, chosen, error))
        return false;
    if (!chosen && !places_join(dir, setting_variable("XDG_CACHE_HOME"), "gcd") &&
        !places_join(dir, setting_variable("HOME"), ".cache/gcd"))
        places->cache_moved = "there is no home directory";
    else if (is_on_network(dir))
        places->cache_moved = chosen ? "the chosen directory is on a network file system"
                                     : "the home directory is on a network file system";
    else if (!chosen && (!places_make_dir(dir, &ignored) || access(dir, W_OK) != 0))
        places->cache_moved = "the home directory is not writable";
    else
        return true;
    return make_private_dir(dir, "/var/tmp", error) || make_local_dir(dir, &ignored);
}

/* The name tells apart what one daemon cannot serve together: builds, NVRTCs and caches. It is
 * under /tmp because a batch job and a login shell see different runtime directories. */
static bool find_socket(Places *places, const char *chosen, Error *error) {
    if (chosen)
        return make_absolute(places->socket, chosen, error);
    char dir[PATH_MAX], name[96];
    uint32_t cache = (uint32_t)table_hash(places->cache_dir, strlen(places->cache_dir));
    snprintf(name, sizeof name, "%s-nvrtc-%s-%08x.sock", GCD_BUILD, places->nvrtc_version, cache);
    return make_local_dir(dir, error) && places_join(places->socket, dir, name);
}

bool places_find(Places *places, PlaceHints hints, Error *error) {
    const char *socket = hints.socket ? hints.socket : setting_variable("GCD_SOCKET");
    const char *cache = hints.cache_dir ? hints.cache_dir : setting_variable("GCD_CACHE_DIR");
    places->is_default = !socket && !cache;
    places->cache_moved = NULL;
    find_nvrtc(places, hints.nvrtc_dir);
    return find_cache_dir(places, cache, error) && find_socket(places, socket, error);
}

bool places_choose_spare(Places *places, Error *error) {
    char usual[PATH_MAX];
    places->is_default = false;
    if (!find_socket(places, NULL, error))
        return false;
    memcpy(usual, places->socket, sizeof usual);
    snprintf(places->socket, sizeof places->socket, "%.4000s.spare", usual);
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

int places_bind(int socket, const char *path) {
    return reach(socket, path, true);
}

int places_connect(int socket, const char *path) {
    return reach(socket, path, false);
}
