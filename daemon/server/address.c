#include "daemon/server/address.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PASSED_SOCKET = 3 };
static const char OWN_NAME[] = "gcdd-own";

Address address_inherit(void) {
    const char *pid = getenv("LISTEN_PID"), *name = getenv("LISTEN_FDNAMES");
    struct sockaddr_un bound[2] = {0}; /* the second ends a path that fills the first */
    Address address = {-1, -1};
    if (pid && strtol(pid, NULL, 10) == getpid() &&
        getsockname(PASSED_SOCKET, (struct sockaddr *)bound, &(socklen_t){sizeof *bound}) == 0 &&
        bound->sun_family == AF_UNIX) {
        address = (Address){PASSED_SOCKET, -1, true, !name || strcmp(name, OWN_NAME) != 0};
        snprintf(address.path, sizeof address.path, "%.*s", (int)sizeof bound->sun_path,
                 bound->sun_path);
        fcntl(PASSED_SOCKET, F_SETFD, FD_CLOEXEC);
    }
    unsetenv("LISTEN_PID");
    unsetenv("LISTEN_FDS");
    unsetenv("LISTEN_FDNAMES");
    return address;
}

bool address_hand_on(const Address *address) {
    char pid[16];
    snprintf(pid, sizeof pid, "%d", getpid());
    return dup2(address->socket, PASSED_SOCKET) >= 0 && fcntl(PASSED_SOCKET, F_SETFD, 0) == 0 &&
           setenv("LISTEN_PID", pid, true) == 0 && setenv("LISTEN_FDS", "1", true) == 0 &&
           (address->managed || setenv("LISTEN_FDNAMES", OWN_NAME, true) == 0);
}

static const char *lock_path(char path[PATH_MAX + 8], const Address *address) {
    snprintf(path, PATH_MAX + 8, "%s.lock", address->path);
    return path;
}

/* A daemon that stops unlinks its lock, so one that has been won may no longer have the name. */
static bool take_lock(Address *address, bool *taken, Error *error) {
    char path[PATH_MAX + 8];
    for (struct stat held = {0}; !held.st_nlink;) {
        if (address->lock >= 0)
            close(address->lock);
        address->lock =
            open(lock_path(path, address), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (address->lock < 0)
            return error_set(error, ERROR_SYSTEM, "cannot open %s: %s", path, strerror(errno));
        if (flock(address->lock, LOCK_EX | LOCK_NB) == 0 && fstat(address->lock, &held) == 0)
            continue;
        *taken = errno == EWOULDBLOCK;
        return *taken ? error_set(error, ERROR_DAEMON, "another gcdd serves %s", address->path)
                      : error_set(error, ERROR_SYSTEM, "cannot lock %s: %s", path, strerror(errno));
    }
    return true;
}

static bool bind_socket(Address *address, const Config *config, Error *error) {
    const char *path = address->path;
    struct stat old;
    if (lstat(path, &old) == 0 && !S_ISSOCK(old.st_mode))
        return error_set(error, ERROR_SYSTEM, "%s exists and is not a socket", path);
    unlink(path);
    address->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    mode_t mask = umask(config->is_shared ? 0117 : 0177);
    bool bound = address->socket >= 0 && paths_bind(address->socket, path) == 0;
    umask(mask);
    if (!bound)
        return error_set(error, ERROR_SYSTEM, "cannot bind %s: %s", path, strerror(errno));
    if (config->is_shared && lchown(path, (uid_t)-1, config->group) != 0)
        return error_set(error, ERROR_SYSTEM, "cannot give %s to group %s: %s", path,
                         config->settings[SETTING_GROUP].text, strerror(errno));
    return listen(address->socket, SOMAXCONN) == 0 ||
           error_set(error, ERROR_SYSTEM, "cannot listen on %s: %s", path, strerror(errno));
}

static ino_t inode_at(const char *path) {
    struct stat file;
    return lstat(path, &file) == 0 ? file.st_ino : 0;
}

/* A manager sees to it that one daemon runs, and may not let it write beside the socket. */
bool address_claim(Address *address, const Config *config, bool *taken, Error *error) {
    memcpy(address->path, config->paths.socket, sizeof address->path);
    bool claimed = (take_lock(address, taken, error) || address->managed) &&
                   (address->inherited || bind_socket(address, config, error));
    address->inode = inode_at(address->path);
    return claimed;
}

bool address_is_ours(const Address *address) {
    return address->managed || inode_at(address->path) == address->inode;
}

void address_give_up(Address *address) {
    char path[PATH_MAX + 8];
    struct stat lock;
    if (address->socket < 0)
        return;
    if (!address->managed && address_is_ours(address))
        unlink(address->path);
    if (fstat(address->lock, &lock) == 0 && lock.st_nlink)
        unlink(lock_path(path, address));
    close(address->socket);
    address->socket = -1;
}
