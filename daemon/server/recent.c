#include "daemon/server/recent.h"

enum { MAX_HIT_BYTES = 8 << 20 };

static void copy_contents(void *context) {
    RecentHit *hit = context;
    CacheEntry *entry = &hit->entry;
    const Bytes *binaries = entry->binaries;
    entry->artifact = wire_copy(&hit->arena, entry->artifact);
    entry->binaries = NEW_ARRAY(&hit->arena, Bytes, entry->kernels);
    for (size_t i = 0; i < entry->kernels; i++)
        entry->binaries[i] = wire_copy(&hit->arena, binaries[i]);
}

static void forget(RecentHit *hit) {
    arena_free(&hit->arena);
    *hit = (RecentHit){0};
}

void recent_keep(Recent *recent, const Key *request, const CacheEntry *entry) {
    RecentHit *hit = &recent->hits[recent->count++ % RECENT_HITS];
    Error ignored;
    forget(hit);
    *hit = (RecentHit){*request,
                       {entry->key, .artifact = entry->artifact, .binaries = entry->binaries,
                        .kernels = entry->kernels, .compile_seconds = entry->compile_seconds},
                       {.limit = MAX_HIT_BYTES}};
    if (!arena_try(&hit->arena, copy_contents, hit, &ignored))
        forget(hit);
}

const CacheEntry *recent_find(const Recent *recent, const Key *request) {
    for (size_t i = 0; i < RECENT_HITS; i++)
        if (key_equal(&recent->hits[i].request, request))
            return &recent->hits[i].entry;
    return NULL;
}

void recent_clear(Recent *recent) {
    for (size_t i = 0; i < RECENT_HITS; i++)
        forget(&recent->hits[i]);
}
