/* Asking the daemon. Each question has a connection of its own, so there is nothing for threads to
 * share or for a forked child to inherit. Everything here fails the arena on an error. */
#pragma once

#include "common/system/paths.h"
#include "common/wire.h"

typedef enum { START_IF_ABSENT, NEVER_START } Starting;

/* Returns a reply of the expected kind; NULL if no daemon runs and none may be started. A daemon
 * that dies in mid-request is replaced, and asked again. One that has fallen silent is given only a
 * moment to answer, until it does. */
Reply *daemon_ask(Arena *arena, const Paths *paths, Starting starting, const Request *request,
                  Gcd__Reply__KindCase expected);
/* The socket at which a daemon has just answered a hello; NULL if none runs. */
const char *daemon_find(Arena *arena, const Paths *paths);
/* A request of a kind that carries nothing. */
Request *daemon_request(Arena *arena, Gcd__Request__KindCase kind);
/* A request of one of the kinds that bring a graph. */
Request *daemon_graph_request(Arena *arena, Gcd__Request__KindCase kind, Graph *graph,
                              Options *options, Gcd__Compile__Cache cache);
