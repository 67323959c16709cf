/* Whatever takes a request may fail its arena, up to the moment that it is handed on. */
#include "daemon/requests/requests.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "build_info.h"
#include "common/abilities.h"
#include "common/graph/graph.h"
#include "common/log.h"
#include "daemon/build/builds.h"
#include "daemon/build/dry_runs.h"
#include "daemon/build/verdicts.h"
#include "daemon/compiler/compiler.h"
#include "daemon/requests/admin.h"
#include "daemon/server/reply.h"

/* What the loop reads itself. Anything larger would hold up other clients' hits. */
enum { SMALL_FRAME = 512 << 10, SMALL_ARENA = 8 << 20 };

/* Where a request has gone, or is to go. */
typedef enum { ANSWERED, TO_COMPILER, TO_ADMIN } Destination;

/* One client's limits must not bind the others. That client is hung up on, and starts a successor.
 */
static bool makes_way(Connection *c, const Gcd__Hello *hello) {
    Server *server = c->server;
    if (!server->started_by_client || server->config.is_shared || c->requester.user != geteuid() ||
        !ceilings_are_below(&server->ceilings, hello->ceilings, hello->n_ceilings))
        return false;
    log_line(LOG_WARNING, "stopping, since process %d can start a daemon with higher limits",
             c->process);
    server_stop(server);
    return true;
}

static void greet(Connection *c, const Request *request) {
    c->doomed = true;
    if (request->kind_case != GCD__REQUEST__KIND_HELLO)
        arena_fail(&c->arena, ERROR_INVALID, "the first request must be a hello");
    const Gcd__Hello *hello = request->hello;
    if (hello->protocol != PROTOCOL_VERSION)
        arena_fail(&c->arena, ERROR_DAEMON,
                   "the client (gcd %s) speaks protocol %u, and the daemon (gcd %s) speaks %d",
                   graph_is_word(hello->version) ? hello->version : "unknown", hello->protocol,
                   GCD_VERSION, PROTOCOL_VERSION);
    snprintf(c->requester.job, sizeof c->requester.job, "%s", hello->job);
    Reply *reply = reply_new(c, GCD__REPLY__KIND_HELLO);
    reply->hello = MESSAGE(&c->arena, hello);
    reply->hello->protocol = PROTOCOL_VERSION;
    reply->hello->version = GCD_VERSION;
    reply->hello->pulse = c->wants_pulse = hello->pulse;
    reply->hello->build = GCD_BUILD;
    reply->hello->abilities = OWN_ABILITIES;
    reply->hello->nvrtc = c->server->config.paths.nvrtc_version;
    c->doomed = makes_way(c, hello);
    reply->hello->n_settings = c->doomed ? 0 : DAEMON_SETTINGS; /* or it would warn of them */
    reply->hello->settings = c->server->config.shown;
    c->greeted = true;
    connection_reply(c, reply);
}

static bool is_cached(Connection *c, CacheEntry *entry) {
    return c->parsed.request->compile->cache != GCD__COMPILE__CACHE__OFF &&
           reply_find_entry(c, entry);
}

static void refuse_cpu_code(Connection *c) {
    if (c->parsed.target->emulated && c->server->config.is_shared)
        arena_fail(&c->arena, ERROR_UNSUPPORTED,
                   "a shared daemon does not compile for emu, whose kernels are host code");
}

static void serve_hit(Connection *c, const CacheEntry *entry) {
    Cache *cache = c->server->cache;
    log_line(LOG_INFO, "hit %s", entry->key.hex);
    cache_note(cache, &c->requester, &entry->key, COUNTER_hits);
    cache_count(cache, COUNTER_microseconds_saved, (int64_t)(entry->compile_seconds * 1e6));
    reply_send_compiled(c, entry, GCD__COMPILED__SOURCE__HIT, "");
}

static Destination serve_compile(Connection *c) {
    CacheEntry entry = {c->key};
    refuse_cpu_code(c);
    if (build_join(c))
        return TO_COMPILER;
    if (!is_cached(c, &entry)) {
        build_start(c, entry.was_damaged);
        return TO_COMPILER;
    }
    if (c->frame_key.hex[0])
        recent_keep(&c->server->recent, &c->frame_key, &entry);
    serve_hit(c, &entry);
    return ANSWERED;
}

/* False unless the same bytes have lately been a hit, and would still be one. */
static bool serve_again(Connection *c) {
    const CacheEntry *entry = recent_find(&c->server->recent, &c->frame_key);
    if (!entry)
        return false;
    CacheView view = cache_view(c->server->cache, FOR_HITS, &c->arena, EVERYONE);
    bool is_there = cache_has_graph(&view, &entry->key);
    cache_view_end(&view);
    if (is_there) {
        c->key = entry->key;
        cache_count(c->server->cache, COUNTER_requests, 1);
        serve_hit(c, entry);
    }
    return is_there;
}

static Destination serve_plan(Connection *c) {
    CacheEntry entry = {c->key};
    refuse_cpu_code(c);
    if (!is_cached(c, &entry)) {
        dry_run_start(c);
        return TO_COMPILER;
    }
    reply_send_compiled(c, &(CacheEntry){.artifact = entry.artifact}, GCD__COMPILED__SOURCE__HIT,
                        "");
    return ANSWERED;
}

static void serve_ops(Connection *c) {
    Text text = text_new(&c->arena);
    compiler_list_ops(&text, c->parsed.request->with_op_flags);
    Reply *reply = reply_new(c, GCD__REPLY__KIND_TEXT);
    reply->text = text.data;
    connection_reply(c, reply);
}

static void serve_count(Connection *c, const char *reason) {
    const char *name = arena_format(&c->arena, DEPARTURE_PREFIX "%.64s", reason);
    Counter counter = COUNTER_via_aot_other;
    for (Counter other = 0; other < COUNTER_COUNT; other++)
        counter = strcmp(counter_name(other), name) ? counter : other;
    cache_count(c->server->cache, counter, 1);
    connection_reply(c, reply_new(c, GCD__REPLY__KIND_DONE));
}

static void serve_restored(Connection *c, uint32_t microseconds) {
    cache_count(c->server->cache, COUNTER_frames_restored, 1);
    cache_count(c->server->cache, COUNTER_restore_microseconds_saved, microseconds);
    connection_reply(c, reply_new(c, GCD__REPLY__KIND_DONE));
}

static void serve_stop(Connection *c) {
    connection_require_owner(c);
    server_stop(c->server);
    connection_reply(c, reply_new(c, GCD__REPLY__KIND_DONE));
}

static Destination dispatch(Connection *c) {
    const Request *request = c->parsed.request;
    switch (c->greeted ? request->kind_case : GCD__REQUEST__KIND_HELLO) {
    case GCD__REQUEST__KIND_HELLO: greet(c, request); return ANSWERED;
    case GCD__REQUEST__KIND_COMPILE: return serve_compile(c);
    case GCD__REQUEST__KIND_PLAN: return serve_plan(c);
    case GCD__REQUEST__KIND_INSPECT:
    case GCD__REQUEST__KIND_DUMP: dry_run_start(c); return TO_COMPILER;
    case GCD__REQUEST__KIND_BALLOT: verdict_start(c); return TO_COMPILER;
    case GCD__REQUEST__KIND_OPS: serve_ops(c); return ANSWERED;
    case GCD__REQUEST__KIND_COUNT: serve_count(c, request->count); return ANSWERED;
    case GCD__REQUEST__KIND_RESTORED: serve_restored(c, request->restored); return ANSWERED;
    case GCD__REQUEST__KIND_STOP: serve_stop(c); return ANSWERED;
    default: admin_admit(c); return TO_ADMIN; /* it refuses any kind that it does not know */
    }
}

typedef struct {
    Connection *connection;
    Destination destination;
} Dispatch;

static void try_dispatch(void *context) {
    Dispatch *d = context;
    d->destination = dispatch(d->connection);
}

static void serve(Task *task) {
    Connection *c = CONTAINER_OF(task, Connection, task);
    const Request *request = c->parsed.request;
    bool compiles = c->greeted && request && request->kind_case == GCD__REQUEST__KIND_COMPILE;
    Error error = c->error;
    Dispatch d = {c};
    cache_count(c->server->cache, COUNTER_requests, compiles);
    c->arena.limit = MAX_REQUEST_BYTES;
    if (!error.code && connection_hold_request(c, &error) &&
        arena_try(&c->arena, try_dispatch, &d, &error)) {
        if (d.destination == TO_ADMIN)
            admin_take(c);
        return;
    }
    if (compiles)
        cache_note(c->server->cache, &c->requester, NULL, COUNTER_failures);
    connection_fail(c, &error);
}

static void read_frame(void *context) {
    Connection *c = context;
    parse_request(&c->arena, c->frame, &c->parsed);
    if (c->parsed.text)
        c->key = key_of_graph(c->parsed.text,
                              toolchain_identity(c->server->toolchain, c->parsed.target));
}

static bool read_within(Connection *c, size_t bytes) {
    arena_free(&c->arena);
    c->arena.limit = bytes;
    c->parsed = (ParsedRequest){0};
    c->error.code = ERROR_NONE;
    return arena_try(&c->arena, read_frame, c, &c->error) || c->error.code != ERROR_MEMORY;
}

static void read_large(Task *task) {
    read_within(CONTAINER_OF(task, Connection, task), MAX_REQUEST_BYTES);
}

void request_handle(Connection *c) {
    bool is_small = c->frame.len <= SMALL_FRAME;
    c->frame_key = is_small ? key_of_bytes(&c->frame, 1) : (Key){0};
    if (is_small && c->greeted && serve_again(c))
        return;
    c->task = (Task){read_large, serve};
    if (is_small && read_within(c, SMALL_ARENA)) {
        serve(&c->task);
    } else {
        arena_free(&c->arena);
        workers_submit(c->server->pools[POOL_PARSE], &c->task, NULL);
    }
}
