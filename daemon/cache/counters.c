#include "daemon/cache/counters.h"

#include "daemon/cache/internal.h"

const char *counter_name(Counter counter) {
#define X(name) #name,
    static const char *const names[] = {COUNTERS(X)};
#undef X
    return names[counter];
}

void cache_count(Cache *cache, Counter counter, int64_t amount) {
    uv_mutex_lock(&cache->noting);
    cache->counts[counter] += amount;
    uv_mutex_unlock(&cache->noting);
}
