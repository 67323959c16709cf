/* A miss, from request to reply. The fleet is asked for the entry. Failing that, one task makes the
 * plan, and one for each kernel finds or compiles it. A last one stores the entry, so a client that
 * has its reply can count on a hit. Whoever needs a graph that is in flight waits for it.
 *
 * The first requester's connection holds the graph. It stays open until it is answered, even if the
 * client has died, so nobody's compile depends on another's life. */
#include "daemon/build/builds.h"

#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "daemon/build/kernels.h"
#include "daemon/compiler/compiler.h"
#include "daemon/server/reply.h"
#include "daemon/workers/quarantine.h"

enum { MAX_KERNEL_BYTES = 4 << 20 }; /* of source; NVRTC would take minutes over far less */

struct Build {
    Task task;
    Build *next;
    Server *server;
    Connection *requester, *joiners;
    const Gcd__Compile *compile;
    const Target *target;
    Key key;
    TaskQueue queue;
    Claim *claim;
    bool is_hosted, is_fetched;
    Arena arena, scratch; /* the second is the compiler's, and is freed before NVRTC starts */
    Compilation compilation;
    CacheEntry entry;
    Bytes sealed;                 /* for the fleet */
    Need *needs, **longest_first; /* the last kernel to start should not be the one to wait for */
    size_t need_count, unfinished;
    double started;
    Error error, uncached;
};

static bool stores(Gcd__Compile__Cache use) {
    return use == GCD__COMPILE__CACHE__USE || use == GCD__COMPILE__CACHE__REQUIRE;
}

/* Answering */

/* On this error PyTorch's client hands the graph to AOTAutograd, or runs that one call itself. */
static bool is_rerouted(const Build *b, const Error *error) {
    return b->is_hosted && error->code == ERROR_UNSUPPORTED && error->call != NO_CALL;
}

static void answer(const Build *b, Connection *c, const Error *error) {
    Cache *cache = b->server->cache;
    if (error->code) {
        cache_note(cache, &c->requester, NULL, COUNTER_failures);
        cache_count(cache, COUNTER_rerouted, is_rerouted(b, error));
        connection_fail(c, error);
        return;
    }
    bool joined = c != b->requester;
    cache_note(cache, &c->requester, &b->key,
               joined          ? COUNTER_joined
               : b->is_fetched ? COUNTER_hits
                               : COUNTER_misses);
    reply_send_compiled(c, &b->entry,
                        joined          ? GCD__COMPILED__SOURCE__JOINED
                        : b->is_fetched ? GCD__COMPILED__SOURCE__HIT
                                        : GCD__COMPILED__SOURCE__MISS,
                        b->uncached.message);
}

static void answer_all(Build *b, const Error *error) {
    Build **link = &b->server->builds;
    while (*link != b)
        link = &(*link)->next;
    *link = b->next;
    for (Connection *c = b->joiners; c; c = c->next_waiter)
        answer(b, c, error);
    answer(b, b->requester, error);
}

static void conclude(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task);
    if (!b->error.code)
        log_line(LOG_INFO, "%s %s, which takes %.3f s", b->is_fetched ? "fetched" : "compiled",
                 b->key.hex, b->entry.compile_seconds);
    answer_all(b, &b->error);
    for (size_t i = 0; i < b->need_count; i++)
        kernel_release(&b->needs[i]);
    fleet_settle(b->claim, &b->arena, b->sealed);
    arena_free(&b->arena);
    free(b);
}

/* Storing */

static void seal(void *context) {
    Build *b = context;
    b->sealed = fleet_seal(b->server->fleet, &b->arena, &b->entry);
}

static void store(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task);
    Error ignored;
    if (b->error.code || !stores(b->compile->cache))
        return;
    if (!cache_store(b->server->cache, &b->entry, &b->uncached))
        cache_count(b->server->cache, COUNTER_uncached, 1);
    if (b->claim && !b->is_fetched)
        arena_try(&b->arena, seal, b, &ignored);
}

static void finish_part(Build *b) {
    if (--b->unfinished)
        return;
    if (!b->is_fetched)
        b->entry.compile_seconds = log_clock() - b->started;
    b->task = (Task){store, conclude};
    workers_submit(b->server->pools[POOL_STORE], &b->task, NULL);
}

/* Compiling */

static void take_kernel(Need *need, Bytes binary, const Error *error) {
    Build *b = need->build;
    b->entry.binaries[need - b->needs] = binary;
    if (error) {
        b->error = *error;
        error_wrap(&b->error, "kernel %td", need - b->needs);
    }
    finish_part(b);
}

/* A client with many requests in the queue moves that much more slowly with each. */
static TaskQueue *queue_of(Build *b) {
    b->queue.stride = (uint64_t)connection_rivals(b->requester);
    return &b->queue;
}

static void request_kernels(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task);
    TaskQueue *queue = queue_of(b);
    for (size_t i = 0; i < b->need_count && !b->error.code; i++) {
        b->unfinished++;
        kernel_request(b->server, b->target, queue, b->longest_first[i]);
    }
    finish_part(b);
}

static int by_length(const void *a, const void *b) {
    size_t first = strlen((*(Need *const *)a)->unit), second = strlen((*(Need *const *)b)->unit);
    return (first < second) - (first > second);
}

static void plan(void *context) {
    Build *b = context;
    quarantine_check(&b->scratch, &b->key);
    b->compilation = compile(&b->scratch, b->compile->graph, b->compile->options);
}

static void keep_plan(void *context) {
    Build *b = context;
    Arena *arena = &b->arena;
    Compilation result = b->compilation;
    size_t count = result.artifact->n_kernels;
    const char *toolchain = toolchain_identity(b->server->toolchain, b->target);
    b->entry.artifact = reply_pack_artifact(arena, b->compile, result.artifact);
    b->entry.sources = NEW_ARRAY(arena, const char *, count);
    b->entry.kernel_keys = NEW_ARRAY(arena, Key, count);
    b->entry.binaries = NEW_ARRAY(arena, Bytes, count);
    b->needs = NEW_ARRAY(arena, Need, count);
    b->longest_first = NEW_ARRAY(arena, Need *, count);
    for (size_t i = 0; i < count; i++) {
        if (strlen(result.sources[i]) > MAX_KERNEL_BYTES)
            arena_fail(arena, ERROR_UNSUPPORTED, "kernel %zu passes the limit of %d MiB of source",
                       i, MAX_KERNEL_BYTES >> 20);
        b->entry.sources[i] = arena_format(arena, "%s", result.sources[i]);
        const char *unit = toolchain_unit(arena, b->target, result.sources[i]);
        b->entry.kernel_keys[i] = key_of_kernel(unit, b->target->name, toolchain);
        quarantine_check(arena, &b->entry.kernel_keys[i]);
        b->needs[i] = (Need){b->entry.kernel_keys[i], unit, take_kernel, b,
                             b->compile->cache == GCD__COMPILE__CACHE__OFF};
        b->longest_first[i] = &b->needs[i];
    }
    qsort(b->longest_first, count, sizeof(Need *), by_length);
    b->need_count = b->entry.kernels = count;
}

static void run_plan(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task);
    b->started = log_clock();
    quarantine_suspect(&b->key);
    if (arena_try(&b->scratch, plan, b, &b->error))
        arena_try(&b->arena, keep_plan, b, &b->error);
    arena_free(&b->scratch);
    quarantine_suspect(NULL);
}

/* The build, and the graph in its requester's arena, are left to the thread. */
static void give_up(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task);
    Error error;
    quarantine_overdue(&b->key, server_setting(b->server, SETTING_DEADLINE), &error);
    b->requester->arena = (Arena){0};
    answer_all(b, &error);
    fleet_settle(b->claim, &(Arena){0}, (Bytes){0});
}

/* Starting */

static void take_from_fleet(void *context, const CacheEntry *found) {
    Build *b = context;
    b->is_fetched = found;
    if (found) {
        b->entry = *found;
        cache_count(b->server->cache, COUNTER_remote_hits, 1);
        cache_count(b->server->cache, COUNTER_microseconds_saved,
                    (int64_t)(found->compile_seconds * 1e6));
        finish_part(b);
    } else if (b->compile->cache == GCD__COMPILE__CACHE__REQUIRE) {
        cache_note_refusal(b->server->cache, b->requester->requester.user, &b->entry);
        error_set(&b->error, ERROR_INVALID, "GCD_CACHE is 'require', and graph %.12s is not cached",
                  b->key.hex);
        finish_part(b);
    } else {
        b->task = (Task){run_plan, request_kernels, give_up};
        workers_submit(b->server->pools[POOL_COMPILE], &b->task, queue_of(b));
    }
}

void build_start(Connection *c, bool was_damaged) {
    Server *server = c->server;
    const ParsedRequest *parsed = &c->parsed;
    const Gcd__Compile *compile = parsed->request->compile;
    connection_queue(c);
    Build *b = malloc(sizeof *b);
    if (!b)
        arena_fail(&c->arena, ERROR_MEMORY, "out of memory");
    *b = (Build){.next = server->builds,
                 .server = server,
                 .requester = c,
                 .compile = compile,
                 .target = parsed->target,
                 .key = c->key,
                 .is_hosted = compile->options->hosted,
                 .entry = {c->key, parsed->target->name, parsed->text, compile->graph->n_calls,
                           .was_damaged = was_damaged},
                 .unfinished = 1};
    server->builds = b;
    if (!stores(compile->cache) ||
        !(b->claim = fleet_ask(server->fleet, &b->key, take_from_fleet, b)))
        take_from_fleet(b, NULL);
}

/* Nobody gets an outcome that follows from how another uses the cache. */
static bool may_join(const Build *b, const Connection *c) {
    Gcd__Compile__Cache ours = c->parsed.request->compile->cache, theirs = b->compile->cache;
    return key_equal(&b->key, &c->key) && (ours == theirs || (theirs == GCD__COMPILE__CACHE__USE &&
                                                              ours != GCD__COMPILE__CACHE__OFF));
}

bool build_join(Connection *c) {
    Build *b = c->server->builds;
    while (b && !may_join(b, c))
        b = b->next;
    if (b) {
        connection_queue(c);
        c->next_waiter = b->joiners;
        b->joiners = c;
    }
    return b;
}
