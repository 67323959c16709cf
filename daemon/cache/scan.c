/* Going through every entry in the order of their keys, a slice at a time, to export or verify. */
#include <string.h>

#include "daemon/cache/internal.h"

static void drop_damaged(const CacheView *view, const Key *key) {
    Error error;
    if (!cache_evict(view->cache, key, "damaged", &error))
        arena_raise(view->arena, &error);
    cache_count(view->cache, COUNTER_damaged, 1);
}

Gcd__Slice *cache_scan(const CacheView *view, const char *after, bool exporting) {
    enum { SLICE_BYTES = 16 << 20 };
    static const char sql[] =
        "SELECT key FROM graphs g WHERE key > ?2 AND " IS_VISIBLE " ORDER BY key";
    Gcd__Slice *slice = MESSAGE(view->arena, slice);
    sqlite3_stmt *row = database_query(view->db, sql, "it", view->user, after);
    while (database_row(view->db, row)) {
        CacheEntry entry = {0};
        const char *key = cache_keep_text(view, row, 0);
        if (!key_parse(&entry.key, key) || strcmp(key, after) <= 0) {
            if (!view->db->error.code)
                error_set(&view->db->error, ERROR_INVALID, "its keys are damaged");
            break;
        }
        bool sound = cache_read_whole(view, &entry);
        ++*(sound ? &slice->sound : &slice->damaged);
        if (sound && exporting)
            slice->entry = record_seal(view->arena, &entry, NULL);
        else if (!sound && !exporting)
            drop_damaged(view, &entry.key);
        if (slice->entry.len || view->arena->reserved > SLICE_BYTES) {
            slice->last_key = (char *)key;
            break;
        }
    }
    cache_require_read(view);
    return slice;
}
