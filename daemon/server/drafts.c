/* Requests that run the compiler but not NVRTC, and leave the cache alone: a dump of each stage, an
 * inspection, or the plan for a client that does not wait for its kernels. */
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
    Reply reply;
    Bytes artifact;
    Error error;
} Draft;

static void write_draft(void *context) {
    Draft *d = context;
    Arena *arena = &d->arena;
    const Gcd__Compile *asked = d->request->compile;
    quarantine_check(arena, &d->key);
    gcd__reply__init(&d->reply);
    if (d->request->kind_case == GCD__REQUEST__KIND_PLAN) {
        d->artifact =
            wire_pack(arena, &compile(arena, asked->graph, asked->options).artifact->base);
    } else if (d->request->kind_case == GCD__REQUEST__KIND_DUMP) {
        Text dump = text_new(arena);
        compiler_inspect(arena, asked->graph, asked->options, &dump);
        d->reply.kind_case = GCD__REPLY__KIND_TEXT;
        d->reply.text = dump.data;
    } else {
        d->reply.kind_case = GCD__REPLY__KIND_INSPECTION;
        d->reply.inspection = compiler_inspect(arena, asked->graph, asked->options, NULL);
    }
}

static void run(Task *task) {
    Draft *d = CONTAINER_OF(task, Draft, task);
    quarantine_suspect(&d->key);
    arena_try(&d->arena, write_draft, d, &d->error);
    quarantine_suspect(NULL);
}

static void send_draft(Task *task) {
    Draft *d = CONTAINER_OF(task, Draft, task);
    if (d->error.code)
        connection_fail(d->requester, &d->error);
    else if (d->reply.kind_case)
        connection_reply(d->requester, &d->reply);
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
