/* Where things are on this machine. Clients and the daemon must come to the same answers, so both
 * ask here. */
#pragma once

#include <limits.h>
#include <sys/un.h>

#include "common/error.h"

/* Only root can make this directory, so whoever owns it was put there by root. */
#define SYSTEM_DIR "/run/gcd"
#define SYSTEM_SOCKET SYSTEM_DIR "/gcd.sock"

typedef struct {
    char nvrtc[PATH_MAX];          /* empty if there is none */
    char nvrtc_builtins[PATH_MAX]; /* the library that NVRTC loads by name */
    char nvrtc_version[16];        /* "13.0", or "none" */
    char cache_dir[PATH_MAX];
    const char *cache_moved; /* why it is not where it would be; else NULL */
    char socket[PATH_MAX];
    bool is_default; /* neither socket nor cache was chosen, so the system's daemon will do */
} Paths;

/* What a caller knows better than the environment. Any field may be NULL. */
typedef struct {
    const char *socket, *cache_dir;
    const char *nvrtc_dir; /* comes after GCD_NVRTC_DIR, before the usual places */
} PathHints;

/* Also makes the directory of the default socket. */
bool paths_find(Paths *paths, PathHints hints, Error *error);

/* Changes the socket to that of a second daemon, for when the usual one will not serve. */
bool paths_choose_spare(Paths *paths, Error *error);

/* The directory of the program or library that this code is linked into. */
bool paths_own_dir(char dir[PATH_MAX]);
/* Joins two parts with a slash. Returns false if the path is too long. */
bool paths_join(char path[PATH_MAX], const char *dir, const char *name);
/* Makes a directory and its parents, for this user alone. */
bool paths_make_dir(const char *path, Error *error);

/* Binds or connects a socket, at a path of any length. Returns -1 and sets errno on failure. */
int paths_bind(int socket, const char *path);
int paths_connect(int socket, const char *path);
