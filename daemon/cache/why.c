/* Why a graph missed: the lines in which its request differs from the most similar one in the
 * cache. Values are numbered by position, so only lines at the same position are compared. */
#include <string.h>

#include "daemon/cache/internal.h"

enum { MOST_LINES = 10, MOST_COLUMNS = 200 };

/* Counts the lines that differ. `text`, unless NULL, gets the first few. */
static size_t compare(Text *text, const char *now, const char *before) {
    size_t differences = 0;
    for (int line = 1; *now || *before; line++) {
        size_t a = strcspn(now, "\n"), b = strcspn(before, "\n");
        if ((a != b || memcmp(now, before, a) != 0) && ++differences <= MOST_LINES && text)
            text_add(text, "  line %d: %.*s\n     was: %.*s\n", line,
                     (int)(a < MOST_COLUMNS ? a : MOST_COLUMNS), now,
                     (int)(b < MOST_COLUMNS ? b : MOST_COLUMNS), before);
        now += a + (now[a] != '\0');
        before += b + (before[b] != '\0');
    }
    return differences;
}

static const char *request_of(const CacheView *view, const char *key) {
    sqlite3_stmt *row =
        database_query(view->db, "SELECT request FROM artifacts WHERE key = ?", "t", key);
    return database_row(view->db, row) ? database_text(view->db, row, 0) : "";
}

static const char *last_miss(const CacheView *view, uid_t user) {
    static const char sql[] =
        "SELECT graph FROM requesters WHERE user = ? AND last_missed ORDER BY last_missed DESC";
    sqlite3_stmt *row = database_query(view->db, sql, "i", (int64_t)user);
    return database_row(view->db, row) ? cache_keep_text(view, row, 0) : NULL;
}

/* It looks at the entries that are closest in their number of calls. */
static const char *nearest(const CacheView *view, const char *key, const char *request) {
    static const char sql[] =
        "SELECT key FROM graphs g, (SELECT calls AS wanted FROM graphs WHERE key = ?2) "
        "WHERE key != ?2 AND " IS_VISIBLE " ORDER BY abs(calls - wanted), last_used DESC LIMIT 200";
    const char *best = NULL;
    size_t fewest = SIZE_MAX;
    sqlite3_stmt *row = database_query(view->db, sql, "it", view->user, key);
    while (database_row(view->db, row)) {
        const char *other = cache_keep_text(view, row, 0);
        size_t differences = compare(NULL, request, request_of(view, other));
        if (differences < fewest) {
            fewest = differences;
            best = other;
        }
    }
    return best;
}

static void explain(const CacheView *view, Text *text, const char *key) {
    const char *request = arena_format(view->arena, "%s", request_of(view, key));
    const char *other = nearest(view, key, request);
    if (!other) {
        text_add(text, "%.12s is new: there is no other entry to compare it with\n", key);
        return;
    }
    Text lines = text_new(view->arena);
    size_t count = compare(&lines, request, request_of(view, other));
    if (count)
        text_add(text, "%.12s differs from %.12s in %zu line%s\n%s", key, other, count,
                 count == 1 ? "" : "s", lines.data);
    else
        text_add(text, "%.12s is the same request as %.12s, for another gcd or NVRTC\n", key,
                 other);
}

void cache_explain(const CacheView *view, Text *text, const Key *key, uid_t user) {
    const char *missed = key ? key->hex : last_miss(view, user);
    if (missed)
        explain(view, text, missed);
    else
        text_put(text, "none of your misses is in the cache\n");
    cache_require_read(view);
}
