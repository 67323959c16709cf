#include "daemon/build/kernels.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/workers/quarantine.h"

struct KernelBuild {
    Task task;
    KernelBuild *next;
    Server *server;
    const Target *target;
    Key key;
    bool afresh;
    Need *waiters;
    int users;
    bool ready;
    Bytes binary;
    Error error;
    char unit[]; /* its own copy, since a thread that hangs outlives every build */
};

static void make(Task *task) {
    KernelBuild *k = CONTAINER_OF(task, KernelBuild, task);
    Cache *cache = k->server->cache;
    if (!k->afresh && cache_find_kernel(cache, &k->key, &k->binary)) {
        cache_count(cache, COUNTER_kernels_reused, 1);
        return;
    }
    quarantine_suspect(&k->key);
    bool built = toolchain_build(k->server->toolchain, k->target, k->unit, &k->binary, &k->error);
    quarantine_suspect(NULL);
    cache_count(cache, COUNTER_kernels_compiled, built);
}

static void unlist(KernelBuild *k) {
    KernelBuild **link = &k->server->kernels;
    while (*link != k)
        link = &(*link)->next;
    *link = k->next;
}

/* A failure is not kept for later builds: its cause may pass. */
static void fail(KernelBuild *k, const Error *error) {
    unlist(k);
    for (Need *need = k->waiters; need; need = need->next_waiter)
        need->deliver(need, (Bytes){0}, error);
}

static void deliver(Task *task) {
    KernelBuild *k = CONTAINER_OF(task, KernelBuild, task);
    k->ready = !k->error.code;
    if (!k->ready)
        fail(k, &k->error);
    for (Need *need = k->waiters; need && k->ready; need = need->next_waiter)
        need->deliver(need, k->binary, NULL);
}

static void give_up(Task *task) {
    KernelBuild *k = CONTAINER_OF(task, KernelBuild, task);
    Error error;
    quarantine_overdue(&k->key, server_setting(k->server, SETTING_DEADLINE), &error);
    k->users++; /* the thread */
    fail(k, &error);
}

static KernelBuild *start(Server *server, const Target *target, TaskQueue *queue,
                          const Need *need) {
    size_t size = strlen(need->unit) + 1;
    KernelBuild *k = malloc(sizeof *k + size);
    if (!k)
        return NULL;
    *k = (KernelBuild){
        {make, deliver, give_up}, server->kernels, server, target, need->key, need->afresh};
    memcpy(k->unit, need->unit, size);
    server->kernels = k;
    workers_submit(server->pools[POOL_COMPILE], &k->task, queue);
    return k;
}

void kernel_request(Server *server, const Target *target, TaskQueue *queue, Need *need) {
    KernelBuild *k = server->kernels;
    while (k && !(key_equal(&k->key, &need->key) && k->afresh == need->afresh))
        k = k->next;
    cache_count(server->cache, COUNTER_kernels_reused, k != NULL);
    if (!k && !(k = start(server, target, queue, need))) {
        need->deliver(need, (Bytes){0}, &(Error){ERROR_MEMORY, NO_CALL, "out of memory"});
        return;
    }
    need->kernel = k;
    k->users++;
    if (k->ready) {
        need->deliver(need, k->binary, NULL);
    } else {
        need->next_waiter = k->waiters;
        k->waiters = need;
    }
}

void kernel_release(Need *need) {
    KernelBuild *k = need->kernel;
    if (!k || --k->users)
        return;
    if (k->ready) {
        unlist(k);
        free(k->binary.data);
    }
    free(k);
}
