/* The workspace of all the recordings that run on one stream, whichever function they belong to.
 * The stream runs them in turn, and none leaves anything there, so the largest need serves all.
 * Any thread may call these, inside the device's context. */
#pragma once

#include "client/lib/host/host.h"

typedef struct Share Share;

/* A recording may be replayed only by a call that holds the slab that it was made with. */
typedef struct {
    Workspace *workspace;
    size_t bytes;
    uint64_t serial; /* never 0, and no other slab's */
    atomic_size_t holders;
} Slab;

/* NULL if there is no memory. The share lasts until its last member leaves. */
Share *share_join(Device *device, uint64_t stream);
void share_leave(Share *share, const void *member);

/* For one call. A slab that is too small is replaced for all the members. NULL if there is no room.
 */
Slab *share_take(Share *share, const void *member, Host *host, size_t bytes);
/* It may be NULL. */
void share_put_back(Slab *slab);
