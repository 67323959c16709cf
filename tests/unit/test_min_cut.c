/* The minimum cut against trying every cut. */
#include "tests/unit/unit.h"

#include "daemon/compiler/grad/min_cut.h"

enum { VERTICES = 9, EDGES = 24, NETWORKS = 300 };

typedef struct {
    int from, to, cost;
} Link;

static int draw(uint64_t *seed, int below) {
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (int)(*seed >> 33) % below;
}

static int cost_of(const Link *links, unsigned with_source) {
    int cost = 0;
    for (int e = 0; e < EDGES; e++)
        if (with_source >> links[e].from & 1 && !(with_source >> links[e].to & 1))
            cost += links[e].cost;
    return cost;
}

ARENA_TEST(no_cut_is_cheaper_or_as_cheap_and_nearer_the_source) {
    uint64_t seed = 1;
    for (int n = 0; n < NETWORKS; n++) {
        Link links[EDGES];
        Network network = network_new(arena, VERTICES);
        for (int e = 0; e < EDGES; e++) {
            links[e].from = draw(&seed, VERTICES);
            links[e].to = draw(&seed, VERTICES);
            links[e].cost = draw(&seed, 6);
            network_add(&network, links[e].from, links[e].to, links[e].cost);
        }
        const bool *with_source = network_cut(&network);
        unsigned found = 0;
        for (int v = 0; v < VERTICES; v++)
            found |= (unsigned)with_source[v] << v;
        assert_int_equal(found & 3, 1 << SOURCE);
        for (unsigned other = 1 << SOURCE; other < 1u << VERTICES; other += 4)
            assert_true(cost_of(links, other) >= cost_of(links, found) + ((found & ~other) != 0));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_cut_is_cheaper_or_as_cheap_and_nearer_the_source)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
