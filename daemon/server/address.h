/* The daemon's listening socket: one that it binds, one that a service manager has passed to it, or
 * its own from before a restart.
 *
 * Whoever holds the lock beside a socket owns its name. So a socket without a lock is stale, and a
 * daemon that is merely suspended keeps its socket. */
#pragma once

#include "daemon/server/config.h"

typedef struct {
    int socket, lock;
    bool inherited, managed; /* a managed one is not this daemon's to remove */
    char path[PATH_MAX];
    ino_t inode;
} Address;

/* Takes what systemd's protocol has passed to this process, if anything. */
Address address_inherit(void);
/* `taken` says if it failed because another daemon has the name. */
bool address_claim(Address *address, const Config *config, bool *taken, Error *error);
/* False once its file is gone, as after a cleaning of /tmp. No client can reach it then. */
bool address_is_ours(const Address *address);
/* From now on another daemon may start, while this one finishes its work. The lock stays held. */
void address_give_up(Address *address);
/* Leaves the socket for the program that this process becomes next. */
bool address_hand_on(const Address *address);
