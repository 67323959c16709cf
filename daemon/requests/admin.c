/* Each command may fail the connection's arena. */
#include "daemon/requests/admin.h"

#include <unistd.h>

#include "build_info.h"
#include "common/system/peers.h"
#include "daemon/server/reply.h"
#include "daemon/workers/quarantine.h"

static Reply *text_reply(Connection *c, const Text *text) {
    Reply *reply = reply_new(c, GCD__REPLY__KIND_TEXT);
    reply->text = text->data;
    return reply;
}

static Reply *done_reply(Connection *c, bool done, const Error *error) {
    if (!done)
        arena_raise(&c->arena, error);
    return reply_new(c, GCD__REPLY__KIND_DONE);
}

static Reply *stats(Connection *c, const CacheView *view) {
    Server *server = c->server;
    Reply *reply = reply_new(c, GCD__REPLY__KIND_STATS);
    Gcd__Stats *stats = reply->stats = MESSAGE(&c->arena, stats);
    cache_stats(view, stats);
    stats_add(&c->arena, stats, "quarantined", (int64_t)quarantine_count());
    stats_add(&c->arena, stats, "connections", server->connection_count);
    stats_add(&c->arena, stats, "queued", server->queued);
    stats->version = GCD_VERSION;
    stats->nvrtc = server->config.paths.nvrtc_version;
    stats->pid = (uint32_t)getpid();
    stats->n_settings = DAEMON_SETTINGS;
    stats->settings = server->config.shown;
    return reply;
}

static Reply *list(Connection *c, const CacheView *view) {
    Reply *reply = reply_new(c, GCD__REPLY__KIND_ENTRIES);
    reply->entries = cache_list(view);
    return reply;
}

static Reply *show(Connection *c, const CacheView *view) {
    Text text = text_new(&c->arena);
    Key key = cache_complete_key(view, c->parsed.request->show);
    cache_show(view, &text, &key);
    return text_reply(c, &text);
}

static Reply *why(Connection *c, const CacheView *view) {
    const char *prefix = c->parsed.request->why;
    Text text = text_new(&c->arena);
    Key key = *prefix ? cache_complete_key(view, prefix) : (Key){0};
    cache_explain(view, &text, *prefix ? &key : NULL, c->requester.user);
    return text_reply(c, &text);
}

static Reply *scan(Connection *c, const CacheView *view) {
    const Request *request = c->parsed.request;
    Reply *reply = reply_new(c, GCD__REPLY__KIND_SLICE);
    reply->slice = cache_scan(view, request->export_after,
                              request->kind_case == GCD__REQUEST__KIND_EXPORT_AFTER);
    return reply;
}

static Reply *import(Connection *c, const CacheView *view) {
    Error error;
    CacheEntry entry = record_open(&c->arena, c->parsed.request->import_entry, NULL);
    return done_reply(c, cache_store(view->cache, &entry, &error), &error);
}

static Reply *evict(Connection *c, const CacheView *view) {
    const char *prefix = c->parsed.request->evict;
    Error error;
    if (key_is_prefix(prefix) && quarantine_lift(prefix))
        return done_reply(c, true, NULL);
    Key key = cache_complete_key(view, prefix);
    return done_reply(c, cache_evict(view->cache, &key, "evicted", &error), &error);
}

static Reply *clear(Connection *c, const CacheView *view) {
    Error error;
    quarantine_lift("");
    return done_reply(c, cache_clear(view->cache, &error), &error);
}

static Reply *zero(Connection *c, const CacheView *view) {
    Error error;
    return done_reply(c, cache_zero(view->cache, &error), &error);
}

/* Who may ask, and what they see if the daemon is shared. */
typedef enum {
    OWN,          /* anybody, about their own entries */
    OWN_OR_OWNER, /* likewise, but the owner sees everybody's */
    OWNER,
} Access;

static const struct Command {
    Reply *(*serve)(Connection *c, const CacheView *view);
    Access access;
} commands[] = {
    [GCD__REQUEST__KIND_STATS] = {stats, OWN_OR_OWNER},
    [GCD__REQUEST__KIND_LIST] = {list, OWN},
    [GCD__REQUEST__KIND_SHOW] = {show, OWN},
    [GCD__REQUEST__KIND_WHY] = {why, OWN},
    [GCD__REQUEST__KIND_EXPORT_AFTER] = {scan, OWN_OR_OWNER},
    [GCD__REQUEST__KIND_VERIFY_AFTER] = {scan, OWNER},
    [GCD__REQUEST__KIND_IMPORT_ENTRY] = {import, OWNER},
    [GCD__REQUEST__KIND_EVICT] = {evict, OWNER},
    [GCD__REQUEST__KIND_CLEAR] = {clear, OWNER},
    [GCD__REQUEST__KIND_ZERO] = {zero, OWNER},
};

typedef struct {
    Connection *connection;
    const struct Command *command;
    CacheView view;
} Execution;

static void serve(void *context) {
    const Execution *execution = context;
    execution->connection->reply =
        execution->command->serve(execution->connection, &execution->view);
}

static void run(Task *task) {
    Connection *c = CONTAINER_OF(task, Connection, task);
    Cache *cache = c->server->cache;
    const struct Command *command = &commands[c->parsed.request->kind_case];
    bool sees_all = !c->server->config.is_shared ||
                    (command->access != OWN && peer_is_trusted(c->requester.user));
    cache_flush(cache);
    Execution execution = {c, command,
                           cache_view(cache, FOR_REPORTS, &c->arena,
                                      sees_all ? EVERYONE : (int64_t)c->requester.user)};
    arena_try(&c->arena, serve, &execution, &c->error);
    cache_view_end(&execution.view);
    if (command->serve == evict)
        cache_shrink(cache);
}

static void answer(Task *task) {
    Connection *c = CONTAINER_OF(task, Connection, task);
    if (c->error.code)
        connection_fail(c, &c->error);
    else
        connection_reply(c, c->reply);
}

void admin_admit(Connection *c) {
    size_t kind = c->parsed.request->kind_case;
    if (kind >= COUNT_OF(commands) || !commands[kind].serve)
        arena_fail(&c->arena, ERROR_UNSUPPORTED, "gcdd %s does not know this request", GCD_VERSION);
    if (commands[kind].access == OWNER)
        connection_require_owner(c);
}

void admin_take(Connection *c) {
    c->task = (Task){run, answer};
    workers_submit(c->server->pools[POOL_ADMIN], &c->task, NULL);
}
