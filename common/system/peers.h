/* Users and groups, and who is at the other end of a socket. The kernel vouches for that. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/types.h>

bool peer_credentials(int socket, struct ucred *peer);
/* By its own group or a supplementary one, as they were when it connected. */
bool peer_is_in_group(int socket, gid_t group);
/* Whether it is this process's user or root. */
bool peer_is_trusted(uid_t user);

/* Each takes a name or a number. */
bool peer_user_named(const char *name, uid_t *user);
bool peer_group_named(const char *name, gid_t *group);
