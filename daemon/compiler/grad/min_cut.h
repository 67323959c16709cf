/* The cheapest set of edges whose removal parts a network's source from its sink. */
#pragma once

#include <stdint.h>

#include "common/arena.h"

enum { SOURCE, SINK, FIRST_VERTEX };

/* Every path from source to sink must have an edge that costs less than this. */
#define UNCUTTABLE (INT64_MAX / 2)

typedef struct {
    int to, next; /* next: the following edge from the same vertex, or -1 */
    int64_t room;
} Edge;

typedef struct {
    Arena *arena;
    int vertices;
    int *first;       /* by vertex */
    LIST(Edge) edges; /* in pairs: edge e ^ 1 is the reverse of e */
} Network;

Network network_new(Arena *arena, int vertices);
void network_add(Network *network, int from, int to, int64_t cost);
/* By vertex, whether it stays with the source. Of equal cuts it takes the nearest to the source. */
bool *network_cut(Network *network);
