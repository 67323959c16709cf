/* A miss, from request to reply: one task makes the plan, one for each kernel finds or compiles it,
 * and a last one stores the entry. Whoever needs a graph or a kernel that is in flight waits for
 * it.
 *
 * The first requester's connection holds the graph. It stays open until it is answered, even if the
 * client has died, so nobody's compile depends on another's life. */
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "daemon/compiler/compiler.h"
#include "daemon/server/server.h"

/* One build's need for one kernel. */
typedef struct Need {
    Build *build;
    const char *source, *unit;
    KernelBuild *kernel;
    struct Need *next_waiter;
} Need;

struct KernelBuild {
    Task task;
    KernelBuild *next;
    Server *server;
    const Target *target;
    Key key;
    const Need *first;
    Need *waiters;
    int users;
    Bytes binary;
    Error error;
};

struct Build {
    Task task;
    Build *next;
    Server *server;
    Connection *requester, *joiners;
    const Gcd__Compile *compile;
    const Target *target;
    Arena arena;
    CacheEntry entry;
    Need *needs, **longest_first; /* the last kernel to start should not be the one to wait for */
    size_t unfinished;
    char *dump;
    double started;
    Error error;
};

static void answer(Build *b, Connection *c, Gcd__Compiled__Source source) {
    Cache *cache = b->server->cache;
    if (b->error.code) {
        cache_count(cache, COUNTER_failures, 1);
        connection_fail(c, &b->error);
    } else {
        cache_count(cache, c == b->requester ? COUNTER_misses : COUNTER_joined, 1);
        request_reply_compiled(c, &b->entry, source);
    }
}

static void conclude(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task), **link = &b->server->builds;
    while (*link != b)
        link = &(*link)->next;
    *link = b->next;
    if (!b->error.code)
        log_line(LOG_INFO, "compiled %s in %.3f s", b->entry.key.hex, b->entry.compile_seconds);
    for (Connection *c = b->joiners; c; c = c->next_waiter)
        answer(b, c, GCD__COMPILED__SOURCE__JOINED);
    answer(b, b->requester, GCD__COMPILED__SOURCE__MISS);
    for (size_t i = 0; i < b->entry.kernels; i++) {
        KernelBuild *kernel = b->needs[i].kernel;
        if (kernel && --kernel->users == 0) {
            free(kernel->binary.data);
            free(kernel);
        }
    }
    arena_free(&b->arena);
    free(b);
}

static void store(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task);
    b->entry.compile_seconds = log_clock() - b->started;
    if (!b->error.code)
        cache_store_graph(b->server->cache, &b->entry);
}

static void finish_part(Build *b) {
    if (--b->unfinished)
        return;
    b->task = (Task){store, conclude};
    workers_submit(b->server->workers, &b->task, true);
}

/* Kernels */

static void make_kernel(Task *task) {
    KernelBuild *k = CONTAINER_OF(task, KernelBuild, task);
    Cache *cache = k->server->cache;
    if (cache_find_kernel(cache, &k->key, &k->binary)) {
        cache_count(cache, COUNTER_kernels_reused, 1);
    } else if (toolchain_build(k->server->toolchain, k->target, k->first->unit, &k->binary,
                               &k->error)) {
        cache_count(cache, COUNTER_kernels_compiled, 1);
        cache_store_kernel(cache, &k->key, k->first->source, k->binary);
    }
}

static void deliver_kernel(Task *task) {
    KernelBuild *k = CONTAINER_OF(task, KernelBuild, task), **link = &k->server->kernels;
    while (*link != k)
        link = &(*link)->next;
    *link = k->next;
    for (Need *need = k->waiters; need; need = need->next_waiter) {
        Build *b = need->build;
        b->entry.binaries[need - b->needs] = k->binary;
        if (k->error.code) {
            b->error = k->error;
            error_wrap(&b->error, "kernel %td", need - b->needs);
        }
        finish_part(b);
    }
}

static void request_kernel(Build *b, Need *need) {
    Server *server = b->server;
    size_t position = (size_t)(need - b->needs);
    KernelBuild *k = server->kernels;
    while (k && !key_equal(&k->key, &b->entry.kernel_keys[position]))
        k = k->next;
    if (k) {
        cache_count(server->cache, COUNTER_kernels_reused, 1);
    } else if ((k = malloc(sizeof *k))) {
        *k = (KernelBuild){{make_kernel, deliver_kernel},
                           server->kernels,
                           server,
                           b->target,
                           b->entry.kernel_keys[position],
                           need};
        server->kernels = k;
        workers_submit(server->workers, &k->task, false);
    } else {
        error_set(&b->error, ERROR_MEMORY, "out of memory");
        return;
    }
    need->kernel = k;
    need->next_waiter = k->waiters;
    k->waiters = need;
    k->users++;
    b->unfinished++;
}

static void request_kernels(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task);
    b->unfinished = 1;
    for (size_t i = 0; i < b->entry.kernels && !b->error.code; i++)
        request_kernel(b, b->longest_first[i]);
    finish_part(b);
}

/* Graphs */

static int by_length(const void *a, const void *b) {
    size_t first = strlen((*(Need *const *)a)->source),
           second = strlen((*(Need *const *)b)->source);
    return (first < second) - (first > second);
}

static void plan(void *context) {
    Build *b = context;
    Arena *arena = &b->arena;
    Compilation result = compile(arena, b->compile->graph, b->compile->options, NULL);
    size_t count = result.artifact->n_kernels;
    const char *toolchain = toolchain_identity(b->server->toolchain, b->target);
    b->entry.artifact = wire_pack(arena, &result.artifact->base);
    b->entry.kernel_keys = NEW_ARRAY(arena, Key, count);
    b->entry.binaries = NEW_ARRAY(arena, Bytes, count);
    b->needs = NEW_ARRAY(arena, Need, count);
    b->longest_first = NEW_ARRAY(arena, Need *, count);
    for (size_t i = 0; i < count; i++) {
        b->longest_first[i] = &b->needs[i];
        b->needs[i] =
            (Need){b, result.sources[i], toolchain_unit(arena, b->target, result.sources[i])};
        b->entry.kernel_keys[i] = key_of_kernel(b->needs[i].unit, b->target->name, toolchain);
    }
    qsort(b->longest_first, count, sizeof(Need *), by_length);
    b->entry.kernels = count;
}

static void run_plan(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task);
    b->started = log_clock();
    arena_try(&b->arena, plan, b, &b->error);
}

static Build *new_build(Connection *c, const Gcd__Compile *compile, Task task) {
    Build *b = malloc(sizeof *b);
    if (!b)
        arena_fail(&c->arena, ERROR_MEMORY, "out of memory");
    *b = (Build){task, .server = c->server, .requester = c, .compile = compile};
    b->target = target_named(compile->options->target, &b->error);
    return b;
}

void build_start(Connection *c, const Gcd__Compile *compile, const CacheEntry *entry) {
    Build *b = new_build(c, compile, (Task){run_plan, request_kernels});
    b->entry = (CacheEntry){entry->key, entry->target, entry->request, entry->calls};
    b->next = c->server->builds;
    c->server->builds = b;
    workers_submit(c->server->workers, &b->task, false);
}

bool build_join(Connection *c, const Key *key) {
    Build *b = c->server->builds;
    while (b && !key_equal(&b->entry.key, key))
        b = b->next;
    if (b) {
        c->next_waiter = b->joiners;
        b->joiners = c;
    }
    return b;
}

/* Dumps */

static void write_dump(void *context) {
    Build *b = context;
    Text text = text_new(&b->arena);
    compile(&b->arena, b->compile->graph, b->compile->options, &text);
    b->dump = text.data;
}

static void run_dump(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task);
    arena_try(&b->arena, write_dump, b, &b->error);
}

static void send_dump(Task *task) {
    Build *b = CONTAINER_OF(task, Build, task);
    Reply reply = GCD__REPLY__INIT;
    reply.kind_case = GCD__REPLY__KIND_TEXT;
    reply.text = b->dump;
    if (b->dump)
        connection_reply(b->requester, &reply);
    else
        connection_fail(b->requester, &b->error);
    arena_free(&b->arena);
    free(b);
}

void build_dump(Connection *c, const Gcd__Compile *compile) {
    workers_submit(c->server->workers, &new_build(c, compile, (Task){run_dump, send_dump})->task,
                   false);
}
