/* One function for each kind of request. Each answers the connection or hands it to a build, and
 * may fail its arena up to that moment. */
#include <string.h>
#include <unistd.h>

#include "build_info.h"
#include "common/graph.h"
#include "common/log.h"
#include "daemon/compiler/compiler.h"
#include "daemon/server/server.h"

typedef struct {
    Connection *connection;
    Bytes frame;
    const Request *request;
} Handling;

static Reply *new_reply(Connection *c, Gcd__Reply__KindCase kind) {
    Reply *reply = MESSAGE(&c->arena, reply);
    reply->kind_case = kind;
    return reply;
}

static void reply_done(Connection *c) {
    Reply *reply = new_reply(c, GCD__REPLY__KIND_DONE);
    reply->done = MESSAGE(&c->arena, empty);
    connection_reply(c, reply);
}

static void reply_text(Connection *c, const Text *text) {
    Reply *reply = new_reply(c, GCD__REPLY__KIND_TEXT);
    reply->text = text->data;
    connection_reply(c, reply);
}

void request_reply_compiled(Connection *c, const CacheEntry *entry, Gcd__Compiled__Source source) {
    Gcd__Compiled compiled = GCD__COMPILED__INIT;
    Reply reply = GCD__REPLY__INIT;
    compiled.key = (char *)entry->key.hex;
    compiled.source = source;
    compiled.artifact = entry->artifact;
    compiled.n_binaries = entry->kernels;
    compiled.binaries = entry->binaries;
    compiled.nvrtc = c->server->settings.places.nvrtc_version;
    reply.kind_case = GCD__REPLY__KIND_COMPILED;
    reply.compiled = &compiled;
    connection_reply(c, &reply);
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
    Reply *reply = new_reply(c, GCD__REPLY__KIND_HELLO);
    reply->hello = MESSAGE(&c->arena, hello);
    reply->hello->protocol = PROTOCOL_VERSION;
    reply->hello->version = GCD_VERSION;
    c->doomed = false;
    c->greeted = true;
    connection_reply(c, reply);
}

static const Target *check_compile(Arena *arena, const Gcd__Compile *compile) {
    Error error;
    if (!compile->graph || !compile->options)
        arena_fail(arena, ERROR_INVALID, "the request lacks its graph or its options");
    /* To pass over a field that a later client sets would be to compile another graph. */
    wire_require_known_fields(arena, &compile->base);
    graph_validate(arena, compile->graph);
    if (!graph_is_word(compile->options->target))
        arena_fail(arena, ERROR_INVALID, "the target's name is not a word");
    const Target *target = target_named(compile->options->target, &error);
    if (!target)
        arena_raise(arena, &error);
    return target;
}

static void serve_compile(Connection *c, const Gcd__Compile *compile) {
    Server *server = c->server;
    cache_count(server->cache, COUNTER_requests, 1);
    const Target *target = check_compile(&c->arena, compile);
    CacheEntry entry = {.target = target->name,
                        .calls = compile->graph->n_calls,
                        .request = key_request_text(&c->arena, compile->graph, compile->options)};
    entry.key = key_of_graph(entry.request, toolchain_identity(server->toolchain, target));
    if (build_join(c, &entry.key))
        return;
    if (!cache_find_graph(server->cache, &c->arena, &entry)) {
        build_start(c, compile, &entry);
        return;
    }
    log_line(LOG_INFO, "hit %s", entry.key.hex);
    cache_count(server->cache, COUNTER_hits, 1);
    cache_count(server->cache, COUNTER_microseconds_saved, (int64_t)(entry.compile_seconds * 1e6));
    request_reply_compiled(c, &entry, GCD__COMPILED__SOURCE__HIT);
}

static void serve_stats(Connection *c) {
    Reply *reply = new_reply(c, GCD__REPLY__KIND_STATS);
    Gcd__Stats *stats = reply->stats = MESSAGE(&c->arena, stats);
    cache_stats(c->server->cache, &c->arena, stats);
    stats->cache_path = (char *)cache_path(c->server->cache);
    stats->version = GCD_VERSION;
    stats->nvrtc = c->server->settings.places.nvrtc_version;
    stats->pid = (uint32_t)getpid();
    connection_reply(c, reply);
}

static void serve_list(Connection *c) {
    Reply *reply = new_reply(c, GCD__REPLY__KIND_ENTRIES);
    reply->entries = cache_list(c->server->cache, &c->arena);
    connection_reply(c, reply);
}

static void serve_count(Connection *c, const char *reason) {
    const char *name = arena_format(&c->arena, "via_aot_%.64s", reason);
    Counter counter = COUNTER_via_aot_other;
    for (Counter other = 0; other < COUNTER_COUNT; other++)
        counter = strcmp(counter_name(other), name) ? counter : other;
    cache_count(c->server->cache, counter, 1);
    reply_done(c);
}

static void dispatch(void *context) {
    Handling *h = context;
    Connection *c = h->connection;
    const Request *request = h->request = UNPACK(&c->arena, request, h->frame);
    Text text = text_new(&c->arena);
    switch (c->greeted ? request->kind_case : GCD__REQUEST__KIND_HELLO) {
    case GCD__REQUEST__KIND_HELLO: greet(c, request); break;
    case GCD__REQUEST__KIND_COMPILE: serve_compile(c, request->compile); break;
    case GCD__REQUEST__KIND_DUMP:
        check_compile(&c->arena, request->dump);
        build_dump(c, request->dump);
        break;
    case GCD__REQUEST__KIND_OPS:
        compiler_list_ops(&text);
        reply_text(c, &text);
        break;
    case GCD__REQUEST__KIND_STATS: serve_stats(c); break;
    case GCD__REQUEST__KIND_LIST: serve_list(c); break;
    case GCD__REQUEST__KIND_SHOW:
        cache_show(c->server->cache, &text, request->show);
        reply_text(c, &text);
        break;
    case GCD__REQUEST__KIND_STOP:
        server_stop(c->server);
        reply_done(c);
        break;
    case GCD__REQUEST__KIND_COUNT: serve_count(c, request->count); break;
    default:
        arena_fail(&c->arena, ERROR_UNSUPPORTED, "gcdd %s does not know this request", GCD_VERSION);
    }
}

void request_handle(Connection *c, Bytes frame) {
    Handling handling = {c, frame};
    Error error;
    if (arena_try(&c->arena, dispatch, &handling, &error))
        return;
    if (handling.request && handling.request->kind_case == GCD__REQUEST__KIND_COMPILE && c->greeted)
        cache_count(c->server->cache, COUNTER_failures, 1);
    connection_fail(c, &error);
}
