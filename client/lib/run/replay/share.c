/* Freeing a workspace may wait, for the GPU or for the GIL, so that is never done under the lock.
 */
#include "client/lib/run/replay/share.h"

#include <stdlib.h>

/* A larger slab goes when the member that needed it does. A smaller one is not worth the others'
 * recording again. */
enum { MOST_KEPT_BYTES = 16 << 20 };

struct Share {
    Share *next;
    Device *device;
    uint64_t stream;
    size_t members;
    Slab *slab;
    const void *neediest; /* the member that the slab was made for */
};

Share *share_join(Device *device, uint64_t stream) {
    pthread_mutex_lock(&device->sharing);
    Share *share = device->shares;
    while (share && share->stream != stream)
        share = share->next;
    if (!share && (share = malloc(sizeof *share))) {
        *share = (Share){device->shares, device, stream};
        device->shares = share;
    }
    if (share)
        share->members++;
    pthread_mutex_unlock(&device->sharing);
    return share;
}

void share_put_back(Slab *slab) {
    if (slab && --slab->holders == 0) {
        slab->workspace->free(slab->workspace);
        free(slab);
    }
}

void share_leave(Share *share, const void *member) {
    Device *device = share->device;
    pthread_mutex_lock(&device->sharing);
    Slab *slab = share->slab;
    if (--share->members == 0) {
        Share **link = &device->shares;
        while (*link != share)
            link = &(*link)->next;
        *link = share->next;
        free(share);
    } else if (slab && share->neediest == member && slab->bytes > MOST_KEPT_BYTES) {
        share->slab = NULL;
    } else {
        slab = NULL;
    }
    pthread_mutex_unlock(&device->sharing);
    share_put_back(slab);
}

static Slab *new_slab(Host *host, size_t bytes) {
    static atomic_ullong serials;
    Slab *slab = malloc(sizeof *slab);
    Workspace *workspace = slab ? host->reserve(host, bytes ? bytes : 1) : NULL;
    if (!workspace) {
        free(slab);
        return NULL;
    }
    *slab = (Slab){workspace, bytes, ++serials, 1};
    return slab;
}

Slab *share_take(Share *share, const void *member, Host *host, size_t bytes) {
    pthread_mutex_t *lock = &share->device->sharing;
    pthread_mutex_lock(lock);
    Slab *slab = share->slab && share->slab->bytes >= bytes ? share->slab : NULL, *old = NULL;
    if (slab)
        slab->holders++;
    pthread_mutex_unlock(lock);
    if (slab || !(slab = new_slab(host, bytes)))
        return slab;
    pthread_mutex_lock(lock);
    if (!share->slab || share->slab->bytes < bytes) {
        old = share->slab;
        share->slab = slab;
        share->neediest = member;
        slab->holders++;
    }
    pthread_mutex_unlock(lock);
    share_put_back(old);
    return slab;
}
