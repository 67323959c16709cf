/* Dinic's algorithm, without recursion: a path may be as long as the graph. */
#include "daemon/compiler/grad/min_cut.h"

#include <string.h>

Network network_new(Arena *arena, int vertices) {
    Network network = {arena, vertices, NEW_ARRAY(arena, int, (size_t)vertices)};
    memset(network.first, -1, (size_t)vertices * sizeof(int));
    return network;
}

static void add_edge(Network *network, int from, int to, int64_t room) {
    PUSH(network->arena, network->edges, ((Edge){to, network->first[from], room}));
    network->first[from] = (int)network->edges.count - 1;
}

void network_add(Network *network, int from, int to, int64_t cost) {
    add_edge(network, from, to, cost);
    add_edge(network, to, from, 0);
}

/* Levels count from 1 at the source; 0 is out of reach. */
static void find_levels(const Network *network, int *levels, int *queue) {
    memset(levels, 0, (size_t)network->vertices * sizeof *levels);
    levels[queue[0] = SOURCE] = 1;
    for (int head = 0, tail = 1; head < tail; head++) {
        for (int e = network->first[queue[head]]; e >= 0; e = network->edges.at[e].next) {
            const Edge *edge = &network->edges.at[e];
            if (edge->room && !levels[edge->to])
                levels[queue[tail++] = edge->to] = levels[queue[head]] + 1;
        }
    }
}

static void fill_path(Edge *edges, const int *path, int length) {
    int64_t flow = UNCUTTABLE;
    for (int i = 0; i < length; i++)
        flow = edges[path[i]].room < flow ? edges[path[i]].room : flow;
    for (int i = 0; i < length; i++) {
        edges[path[i]].room -= flow;
        edges[path[i] ^ 1].room += flow;
    }
}

/* Fills every shortest path. `untried` has each vertex's first edge that may still lead on. */
static void fill_level_paths(Network *network, const int *levels, int *untried, int *path) {
    Edge *edges = network->edges.at;
    for (int length = 0; length || untried[SOURCE] >= 0;) {
        int at = length ? edges[path[length - 1]].to : SOURCE, e = untried[at];
        if (at == SINK) {
            fill_path(edges, path, length);
            length = 0;
        } else if (e < 0) {
            e = path[--length];
            untried[edges[e ^ 1].to] = edges[e].next;
        } else if (edges[e].room && levels[edges[e].to] == levels[at] + 1) {
            path[length++] = e;
        } else {
            untried[at] = edges[e].next;
        }
    }
}

bool *network_cut(Network *network) {
    size_t count = (size_t)network->vertices;
    int *levels = NEW_ARRAY(network->arena, int, count),
        *scratch = NEW_ARRAY(network->arena, int, count);
    int *untried = NEW_ARRAY(network->arena, int, count);
    for (find_levels(network, levels, scratch); levels[SINK];
         find_levels(network, levels, scratch)) {
        memcpy(untried, network->first, count * sizeof *untried);
        fill_level_paths(network, levels, untried, scratch);
    }
    bool *with_source = NEW_ARRAY(network->arena, bool, count);
    for (size_t v = 0; v < count; v++)
        with_source[v] = levels[v];
    return with_source;
}
