/* The kernels that builds in flight need. Each is found or compiled once, however many wait for it,
 * and kept until the last of them has stored its entry. */
#pragma once

#include "daemon/server/server.h"

/* One build's need for one kernel. */
typedef struct Need Need;
struct Need {
    Key key;
    const char *unit; /* the text to compile */
    /* Gets the binary, which is valid until kernel_release(), or else an error. */
    void (*deliver)(Need *need, Bytes binary, const Error *error);
    Build *build;
    bool afresh; /* it is not to come from the cache */
    KernelBuild *kernel;
    Need *next_waiter;
};

/* The delivery may come before this returns. */
void kernel_request(Server *server, const Target *target, TaskQueue *queue, Need *need);
void kernel_release(Need *need);
