#include "common/system/peers.h"

#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_GROUPS = 4096, ENTRY_BYTES = 1 << 20 /* a group's entry lists its members */ };

bool peer_credentials(int socket, struct ucred *peer) {
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, peer, &(socklen_t){sizeof *peer}) == 0;
}

bool peer_is_in_group(int socket, gid_t group) {
    struct ucred peer;
    gid_t groups[MAX_GROUPS];
    socklen_t size = sizeof groups;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups, &size) != 0)
        size = 0;
    for (size_t i = 0; i < size / sizeof *groups; i++)
        if (groups[i] == group)
            return true;
    return peer_credentials(socket, &peer) && peer.gid == group;
}

bool peer_is_trusted(uid_t user) {
    return user == geteuid() || user == 0;
}

static bool read_number(const char *name, unsigned *number) {
    size_t digits = strspn(name, "0123456789");
    unsigned long long value = strtoull(name, NULL, 10);
    *number = (unsigned)value;
    return digits && !name[digits] && value < (unsigned)-1;
}

bool peer_user_named(const char *name, uid_t *user) {
    if (read_number(name, user))
        return true;
    struct passwd entry, *found = NULL;
    char *space = malloc(ENTRY_BYTES);
    if (space && getpwnam_r(name, &entry, space, ENTRY_BYTES, &found) == 0 && found)
        *user = entry.pw_uid;
    free(space);
    return found;
}

bool peer_group_named(const char *name, gid_t *group) {
    if (read_number(name, group))
        return true;
    struct group entry, *found = NULL;
    char *space = malloc(ENTRY_BYTES);
    if (space && getgrnam_r(name, &entry, space, ENTRY_BYTES, &found) == 0 && found)
        *group = entry.gr_gid;
    free(space);
    return found;
}
