#include "daemon/build/dry_runs.h"

#include <stdlib.h>

#include "daemon/compiler/compiler.h"
#include "daemon/server/reply.h"
#include "daemon/workers/quarantine.h"

typedef struct {
    Task task;
    Connection *requester;
    const Request *request;
    Key key;
    Arena arena;
    Reply reply;
    Bytes artifact;
    Error error;
} DryRun;

static void run_compiler(void *context) {
    DryRun *d = context;
    Arena *arena = &d->arena;
    const Gcd__Compile *asked = d->request->compile;
    quarantine_check(arena, &d->key);
    gcd__reply__init(&d->reply);
    if (d->request->kind_case == GCD__REQUEST__KIND_PLAN) {
        d->artifact = reply_pack_artifact(arena, asked,
                                          compile(arena, asked->graph, asked->options).artifact);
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
    DryRun *d = CONTAINER_OF(task, DryRun, task);
    quarantine_suspect(&d->key);
    arena_try(&d->arena, run_compiler, d, &d->error);
    quarantine_suspect(NULL);
}

static void answer(Task *task) {
    DryRun *d = CONTAINER_OF(task, DryRun, task);
    if (d->error.code)
        connection_fail(d->requester, &d->error);
    else if (d->reply.kind_case)
        connection_reply(d->requester, &d->reply);
    else
        reply_send_compiled(d->requester, &(CacheEntry){.artifact = d->artifact},
                            GCD__COMPILED__SOURCE__MISS, "");
    arena_free(&d->arena);
    free(d);
}

/* The dry run, and the graph in its requester's arena, are left to the thread. */
static void give_up(Task *task) {
    DryRun *d = CONTAINER_OF(task, DryRun, task);
    Connection *c = d->requester;
    quarantine_overdue(&d->key, server_setting(c->server, SETTING_DEADLINE), &c->error);
    c->arena = (Arena){0};
    connection_fail(c, &c->error);
}

void dry_run_start(Connection *c) {
    connection_queue(c);
    DryRun *d = malloc(sizeof *d);
    if (!d)
        arena_fail(&c->arena, ERROR_MEMORY, "out of memory");
    *d = (DryRun){{run, answer, give_up}, c, c->parsed.request, c->key};
    workers_submit(c->server->pools[POOL_COMPILE], &d->task,
                   &(TaskQueue){.stride = (uint64_t)connection_rivals(c)});
}
