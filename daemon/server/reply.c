#include "daemon/server/reply.h"

#include "common/abilities.h"

Reply *reply_new(Connection *c, Gcd__Reply__KindCase kind) {
    Reply *reply = MESSAGE(&c->arena, reply);
    reply->kind_case = kind;
    if (kind == GCD__REPLY__KIND_DONE)
        reply->done = MESSAGE(&c->arena, empty);
    return reply;
}

void reply_send_compiled(Connection *c, const CacheEntry *entry, Gcd__Compiled__Source source,
                         const char *uncached) {
    Gcd__Compiled compiled = GCD__COMPILED__INIT;
    Reply reply = GCD__REPLY__INIT;
    compiled.key = c->key.hex;
    compiled.source = source;
    compiled.artifact = entry->artifact;
    compiled.n_binaries = entry->kernels;
    compiled.binaries = entry->binaries;
    compiled.nvrtc = c->server->config.paths.nvrtc_version;
    compiled.uncached = (char *)uncached;
    reply.kind_case = GCD__REPLY__KIND_COMPILED;
    reply.compiled = &compiled;
    connection_reply(c, &reply);
}

Bytes reply_pack_artifact(Arena *arena, const Gcd__Compile *compile, const Artifact *artifact) {
    return wire_pack(
        arena, abilities_fit(arena, &artifact->base, compile->options->abilities, "the client"));
}

typedef struct {
    CacheView view;
    CacheEntry *entry;
    bool found;
} Lookup;

static void look_up(void *context) {
    Lookup *lookup = context;
    lookup->found = cache_find_graph(&lookup->view, lookup->entry);
}

bool reply_find_entry(Connection *c, CacheEntry *entry) {
    Error error;
    Lookup lookup = {cache_view(c->server->cache, FOR_HITS, &c->arena, EVERYONE), entry};
    bool looked = arena_try(&c->arena, look_up, &lookup, &error);
    cache_view_end(&lookup.view);
    if (!looked)
        arena_raise(&c->arena, &error);
    return lookup.found;
}
