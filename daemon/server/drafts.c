/* Requests that run the compiler but not NVRTC, and leave the cache alone: a dump of each stage, or
 * the plan for a client that does not wait for its kernels. */
#include <stdlib.h>

#include "daemon/compiler/compiler.h"
#include "daemon/server/quarantine.h"
#include "daemon/server/server.h"

typedef struct {
    Task task;
    Connection *requester;
    const Request *request;
    Key key;
    Arena arena;
    Text dump;
    Bytes artifact;
    Error error;
} Draft;

static bool is_dump(const Draft *d) {
    return d->request->kind_case == GCD__REQUEST__KIND_DUMP;
}

static void write_draft(void *context) {
    Draft *d = context;
    const Gcd__Compile *asked = d->request->compile;
    quarantine_check(&d->arena, &d->key);
    d->dump = text_new(&d->arena);
    Compilation result =
        compile(&d->arena, asked->graph, asked->options, is_dump(d) ? &d->dump : NULL);
    d->artifact = wire_pack(&d->arena, &result.artifact->base);
}

static void run(Task *task) {
    Draft *d = CONTAINER_OF(task, Draft, task);
    quarantine_suspect(&d->key);
    arena_try(&d->arena, write_draft, d, &d->error);
    quarantine_suspect(NULL);
}

static void send_draft(Task *task) {
    Draft *d = CONTAINER_OF(task, Draft, task);
    Reply reply = GCD__REPLY__INIT;
    reply.kind_case = GCD__REPLY__KIND_TEXT;
    reply.text = d->dump.data;
    if (d->error.code)
        connection_fail(d->requester, &d->error);
    else if (is_dump(d))
        connection_reply(d->requester, &reply);
    else
        request_reply_compiled(d->requester, &(CacheEntry){.artifact = d->artifact},
                               GCD__COMPILED__SOURCE__MISS, "");
    arena_free(&d->arena);
    free(d);
}

/* The draft, and the graph in its requester's arena, are left to the thread. */
static void give_up(Task *task) {
    Draft *d = CONTAINER_OF(task, Draft, task);
    Connection *c = d->requester;
    quarantine_overdue(&d->key, server_setting(c->server, SETTING_DEADLINE), &c->error);
    c->arena = (Arena){0};
    connection_fail(c, &c->error);
}

void draft_start(Connection *c) {
    connection_queue(c);
    Draft *d = malloc(sizeof *d);
    if (!d)
        arena_fail(&c->arena, ERROR_MEMORY, "out of memory");
    *d = (Draft){{run, send_draft, give_up}, c, c->inquiry.request, c->key};
    workers_submit(c->server->pools[COMPILERS], &d->task,
                   &(Lane){.stride = (uint64_t)connection_rivals(c)});
}
