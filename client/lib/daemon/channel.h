/* One connection to a daemon: requests out and replies in, each within a time limit. */
#pragma once

#include "common/wire.h"

typedef struct {
    Arena *arena;
    const char *path;
    int socket;
    bool lost;   /* the daemon went away, so another might do */
    bool silent; /* it is there, and has given no sign of life */
} Channel;

typedef struct {
    double seconds; /* for the whole reply */
    double silence; /* for any byte to pass */
} Patience;

/* Returns 0, or the errno of its failure. */
int channel_open(Channel *channel, const char *path);
void channel_close(Channel *channel);
/* Fails the arena on any error, a reply that is a Failure or of another kind included. */
Reply *channel_ask(Channel *channel, const Request *request, Gcd__Reply__KindCase expected,
                   Patience patience);
