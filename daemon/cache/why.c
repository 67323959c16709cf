/* gcd-stat's `why`: the cause of a miss, and what has not been compiled as it might. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/table.h"
#include "daemon/cache/difference.h"
#include "daemon/cache/internal.h"

static const char *loss_of(const CacheView *view, const char *key) {
    static const char sql[] =
        "SELECT cause = 'damaged' FROM losses WHERE key = substr(?, 1, 16) ORDER BY rowid DESC";
    sqlite3_stmt *row = database_query(view->db, sql, "t", key);
    return !database_row(view->db, row) ? NULL : sqlite3_column_int(row, 0) ? "damaged" : "evicted";
}

static const char *request_of(const CacheView *view, const char *key) {
    sqlite3_stmt *row =
        database_query(view->db, "SELECT request FROM artifacts WHERE key = ?", "t", key);
    return database_row(view->db, row) ? database_text(view->db, row, 0) : "";
}

void cache_note_refusal(Cache *cache, uid_t user, const CacheEntry *entry) {
    Refusal refusal = {user, cache_now(), entry->key, entry->calls, strdup(entry->request)};
    uv_mutex_lock(&cache->noting);
    free(cache->refusal.request);
    cache->refusal = refusal;
    uv_mutex_unlock(&cache->noting);
}

typedef struct {
    const char *key, *request;
    int64_t calls, stored; /* entries are numbered in the order in which they were stored */
} Miss;

static Miss miss_of(const CacheView *view, const char *key) {
    static const char sql[] = "SELECT request, calls, artifacts.rowid FROM graphs JOIN artifacts "
                              "USING (key) WHERE key = ?";
    sqlite3_stmt *row = database_query(view->db, sql, "t", key);
    if (!database_row(view->db, row))
        return (Miss){0};
    return (Miss){key, cache_keep_text(view, row, 0), sqlite3_column_int64(row, 1),
                  sqlite3_column_int64(row, 2)};
}

typedef struct {
    Arena *arena;
    const Refusal *refusal;
    Miss miss;
} Copying;

static void copy_refusal(void *context) {
    Copying *c = context;
    c->miss = (Miss){arena_format(c->arena, "%s", c->refusal->key.hex),
                     arena_format(c->arena, "%s", c->refusal->request), (int64_t)c->refusal->calls,
                     INT64_MAX};
}

static Miss last_miss(const CacheView *view, uid_t user) {
    static const char sql[] =
        "SELECT graph, last_missed FROM requesters WHERE user = ? AND last_missed "
        "ORDER BY last_missed DESC";
    sqlite3_stmt *row = database_query(view->db, sql, "i", (int64_t)user);
    bool found = database_row(view->db, row);
    double when = found ? sqlite3_column_double(row, 1) : 0;
    Copying copying = {view->arena, &view->cache->refusal};
    uv_mutex_lock(&view->cache->noting);
    if (copying.refusal->request && copying.refusal->user == user && copying.refusal->when > when)
        arena_try(view->arena, copy_refusal, &copying, &(Error){0});
    uv_mutex_unlock(&view->cache->noting);
    return copying.miss.key || !found ? copying.miss : miss_of(view, cache_keep_text(view, row, 0));
}

/* It looks at the earlier entries that are closest in their number of calls. */
static const char *nearest(const CacheView *view, const Miss *miss) {
    static const char sql[] =
        "SELECT key FROM graphs g JOIN artifacts a USING (key) WHERE a.rowid < ?2 AND (calls OR "
        "NOT ?3) AND " IS_VISIBLE " ORDER BY abs(calls - ?3), last_used DESC LIMIT 200";
    const char *best = NULL;
    size_t fewest = SIZE_MAX;
    sqlite3_stmt *row = database_query(view->db, sql, "iii", view->user, miss->stored, miss->calls);
    while (database_row(view->db, row)) {
        const char *other = cache_keep_text(view, row, 0);
        size_t differences = difference_count(miss->request, request_of(view, other));
        if (differences < fewest) {
            fewest = differences;
            best = other;
        }
    }
    return best;
}

static void explain(const CacheView *view, Text *text, const Miss *miss) {
    const char *key = miss->key, *request = miss->request, *loss = loss_of(view, key);
    if (loss) {
        text_add(text, "%.12s missed: it had been cached, and was %s\n", key, loss);
        return;
    }
    const char *other = nearest(view, miss);
    const char *before = other ? arena_format(view->arena, "%s", request_of(view, other)) : "";
    if (!other) {
        text_add(text, "%.12s missed: it is new, and there is no earlier entry\n", key);
    } else if (!strcmp(request, before)) {
        text_add(text,
                 "%.12s missed: the compiler changed. %.12s is the same request, for another gcd "
                 "or NVRTC\n",
                 key, other);
    } else {
        text_add(text, "%.12s missed: it is new. The nearest earlier entry is %.12s\n", key, other);
        difference_print(text, request, before);
    }
}

static void list_departures(Text *text, const int64_t counts[COUNTER_COUNT]) {
    static const char prefix[] = DEPARTURE_PREFIX;
    const char *heading = "\nGraphs that left the direct route\n";
    for (Counter c = 0; c < COUNTER_COUNT; c++) {
        if (!counts[c] || strncmp(counter_name(c), prefix, strlen(prefix)) != 0)
            continue;
        text_add(text, "%s  %6" PRId64 "  %s\n", heading, counts[c],
                 counter_name(c) + strlen(prefix));
        heading = "";
    }
}

typedef struct {
    const char *line;
    size_t steps;
} OpaqueOp;

typedef struct {
    Arena *arena;
    Table seen;
    LIST(OpaqueOp *) ops;
} Census;

typedef struct {
    Census *census;
    Arena scratch;
    Bytes packed;
    const Plan *plan;
} Unpacking;

static void unpack(void *context) {
    Unpacking *u = context;
    const Artifact *artifact = UNPACK(&u->scratch, artifact, u->packed);
    u->plan = artifact->forward;
}

static void count_steps(void *context) {
    const Unpacking *u = context;
    Census *c = u->census;
    for (size_t i = 0; u->plan && i < u->plan->n_steps; i++) {
        const Step *step = u->plan->steps[i];
        if (step->kind_case != GCD__STEP__KIND_OPAQUE || !step->opaque)
            continue;
        char *line =
            arena_format(c->arena, "%.256s: %.256s", step->opaque->op, step->opaque->reason);
        OpaqueOp **op = (OpaqueOp **)table_slot(c->arena, &c->seen, line, strlen(line));
        if (!*op)
            PUSH(c->arena, c->ops, *op = arena_copy(c->arena, &(OpaqueOp){line}, sizeof **op));
        (*op)->steps++;
    }
}

static void list_opaque_ops(const CacheView *view, Text *text) {
    static const char sql[] =
        "SELECT artifact FROM artifacts WHERE key IN (SELECT key FROM graphs g "
        "WHERE " IS_VISIBLE " ORDER BY last_used DESC LIMIT 200)";
    Census census = {view->arena};
    sqlite3_stmt *row = database_query(view->db, sql, "i", view->user);
    while (database_row(view->db, row)) {
        Unpacking u = {&census, .packed = database_bytes(view->db, row, 0)};
        Error error;
        bool counted = !arena_try(&u.scratch, unpack, &u, &error) ||
                       arena_try(view->arena, count_steps, &u, &error);
        arena_free(&u.scratch);
        if (!counted)
            arena_raise(view->arena, &error);
    }
    EACH (op, census.ops)
        text_add(text, "%s  %6zu  %s\n",
                 op_at ? "" : "\nSteps left to PyTorch, in the last 200 entries used\n", op->steps,
                 op->line);
}

void cache_explain(const CacheView *view, Text *text, const Key *key, uid_t user) {
    int64_t counts[COUNTER_COUNT] = {0};
    if (!key)
        cache_read_counts(view->cache, view->db, counts);
    Miss miss = key ? miss_of(view, key->hex) : last_miss(view, user);
    if (miss.key)
        explain(view, text, &miss);
    else
        text_put(text, "none of your misses is in the cache\n");
    if (counts[COUNTER_rebuilds])
        text_put(text, "A damaged database has been set aside, and what it held counts as new\n");
    list_departures(text, counts);
    if (!key)
        list_opaque_ops(view, text);
    cache_require_read(view);
}
