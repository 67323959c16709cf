/* The way of a request: it is read, and then answered here or handed on. Whatever takes it may
 * fail its arena up to that moment. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "build_info.h"
#include "common/graph.h"
#include "common/log.h"
#include "common/peers.h"
#include "daemon/compiler/compiler.h"
#include "daemon/server/server.h"

/* What the loop reads itself. Anything larger would hold up other clients' hits. */
enum { SMALL_FRAME = 512 << 10, SMALL_ARENA = 8 << 20 };

Reply *request_new_reply(Connection *c, Gcd__Reply__KindCase kind) {
    Reply *reply = MESSAGE(&c->arena, reply);
    reply->kind_case = kind;
    if (kind == GCD__REPLY__KIND_DONE)
        reply->done = MESSAGE(&c->arena, empty);
    return reply;
}

void request_reply_compiled(Connection *c, const CacheEntry *entry, Gcd__Compiled__Source source,
                            const char *uncached) {
    Gcd__Compiled compiled = GCD__COMPILED__INIT;
    Reply reply = GCD__REPLY__INIT;
    compiled.key = c->key.hex;
    compiled.source = source;
    compiled.artifact = entry->artifact;
    compiled.n_binaries = entry->kernels;
    compiled.binaries = entry->binaries;
    compiled.nvrtc = c->server->config.places.nvrtc_version;
    compiled.uncached = (char *)uncached;
    reply.kind_case = GCD__REPLY__KIND_COMPILED;
    reply.compiled = &compiled;
    connection_reply(c, &reply);
}

void request_require_owner(Connection *c) {
    if (!peer_is_trusted(c->requester.user))
        arena_fail(&c->arena, ERROR_INVALID, "only the daemon's owner, user %u, may do that",
                   geteuid());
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
    Reply *reply = request_new_reply(c, GCD__REPLY__KIND_HELLO);
    reply->hello = MESSAGE(&c->arena, hello);
    reply->hello->protocol = PROTOCOL_VERSION;
    reply->hello->version = GCD_VERSION;
    reply->hello->build = GCD_BUILD;
    reply->hello->nvrtc = c->server->config.places.nvrtc_version;
    reply->hello->n_settings = DAEMON_SETTINGS;
    reply->hello->settings = c->server->config.shown;
    c->doomed = false;
    c->greeted = true;
    connection_reply(c, reply);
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

static bool is_cached(Connection *c, CacheEntry *entry) {
    Error error;
    if (c->inquiry.request->compile->cache == GCD__COMPILE__CACHE__OFF)
        return false;
    Lookup lookup = {cache_view(c->server->cache, FOR_HITS, &c->arena, EVERYONE), entry};
    bool looked = arena_try(&c->arena, look_up, &lookup, &error);
    cache_view_end(&lookup.view);
    if (!looked)
        arena_raise(&c->arena, &error);
    return lookup.found;
}

static void refuse_host_code(Connection *c) {
    if (c->inquiry.target->emulated && c->server->config.is_shared)
        arena_fail(&c->arena, ERROR_UNSUPPORTED,
                   "a shared daemon does not compile for emu, whose kernels are host code");
}

static void serve_hit(Connection *c, const CacheEntry *entry) {
    Cache *cache = c->server->cache;
    log_line(LOG_INFO, "hit %s", entry->key.hex);
    cache_note(cache, &c->requester, &entry->key, COUNTER_hits);
    cache_count(cache, COUNTER_microseconds_saved, (int64_t)(entry->compile_seconds * 1e6));
    request_reply_compiled(c, entry, GCD__COMPILED__SOURCE__HIT, "");
}

static void serve_compile(Connection *c) {
    CacheEntry entry = {c->key};
    refuse_host_code(c);
    if (build_join(c))
        return;
    if (!is_cached(c, &entry)) {
        build_start(c, entry.was_damaged);
        return;
    }
    if (c->frame_key.hex[0])
        recent_keep(&c->server->recent, &c->frame_key, &entry);
    serve_hit(c, &entry);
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

static void serve_plan(Connection *c) {
    CacheEntry entry = {c->key};
    refuse_host_code(c);
    if (is_cached(c, &entry))
        request_reply_compiled(c, &(CacheEntry){.artifact = entry.artifact},
                               GCD__COMPILED__SOURCE__HIT, "");
    else
        draft_start(c);
}

static void serve_ops(Connection *c) {
    Text text = text_new(&c->arena);
    compiler_list_ops(&text);
    Reply *reply = request_new_reply(c, GCD__REPLY__KIND_TEXT);
    reply->text = text.data;
    connection_reply(c, reply);
}

static void serve_count(Connection *c, const char *reason) {
    const char *name = arena_format(&c->arena, "via_aot_%.64s", reason);
    Counter counter = COUNTER_via_aot_other;
    for (Counter other = 0; other < COUNTER_COUNT; other++)
        counter = strcmp(counter_name(other), name) ? counter : other;
    cache_count(c->server->cache, counter, 1);
    connection_reply(c, request_new_reply(c, GCD__REPLY__KIND_DONE));
}

static void serve_stop(Connection *c) {
    request_require_owner(c);
    server_stop(c->server);
    connection_reply(c, request_new_reply(c, GCD__REPLY__KIND_DONE));
}

static void dispatch(void *context) {
    Connection *c = context;
    const Request *request = c->inquiry.request;
    switch (c->greeted ? request->kind_case : GCD__REQUEST__KIND_HELLO) {
    case GCD__REQUEST__KIND_HELLO: greet(c, request); break;
    case GCD__REQUEST__KIND_COMPILE: serve_compile(c); break;
    case GCD__REQUEST__KIND_PLAN: serve_plan(c); break;
    case GCD__REQUEST__KIND_INSPECT:
    case GCD__REQUEST__KIND_DUMP: draft_start(c); break;
    case GCD__REQUEST__KIND_OPS: serve_ops(c); break;
    case GCD__REQUEST__KIND_COUNT: serve_count(c, request->count); break;
    case GCD__REQUEST__KIND_STOP: serve_stop(c); break;
    default: office_admit(c);
    }
}

static void serve(Task *task) {
    Connection *c = CONTAINER_OF(task, Connection, task);
    const Request *request = c->inquiry.request;
    bool compiles = c->greeted && request && request->kind_case == GCD__REQUEST__KIND_COMPILE;
    Error error = c->error;
    cache_count(c->server->cache, COUNTER_requests, compiles);
    c->arena.limit = MAX_REQUEST_BYTES;
    if (!error.code && connection_hold_request(c, &error) &&
        arena_try(&c->arena, dispatch, c, &error)) {
        if (c->stage == ANSWERING) /* neither answered nor queued */
            office_take(c);
        return;
    }
    if (compiles)
        cache_note(c->server->cache, &c->requester, NULL, COUNTER_failures);
    connection_fail(c, &error);
}

static void read_frame(void *context) {
    Connection *c = context;
    inquiry_read(&c->arena, c->frame, &c->inquiry);
    if (c->inquiry.text)
        c->key = key_of_graph(c->inquiry.text,
                              toolchain_identity(c->server->toolchain, c->inquiry.target));
}

static bool read_within(Connection *c, size_t bytes) {
    arena_free(&c->arena);
    c->arena.limit = bytes;
    c->inquiry = (Inquiry){0};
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
        workers_submit(c->server->pools[PORTER], &c->task, NULL);
    }
}
