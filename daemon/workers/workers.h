/* Threads for work that would hold up the loop. They are not libuv's shared pool, whose threads
 * are few and have small stacks. All of this is for the loop's thread. */
#pragma once

#include <stddef.h>
#include <uv.h>

#include "common/error.h"

#define CONTAINER_OF(pointer, type, field) ((type *)((char *)(pointer)-offsetof(type, field)))

/* Embed it in whatever the task is about. */
typedef struct Task Task;
struct Task {
    void (*run)(Task *task);  /* on a worker */
    void (*done)(Task *task); /* afterwards, on the loop's thread; may be NULL */
    /* In place of `done`, if it passes the deadline. A thread cannot be killed, so what `run` uses
     * must then never be freed. Without this function it has no deadline. */
    void (*overdue)(Task *task);
    uint64_t turn;
    Task *left, *right;
};

/* The tasks of one queue start in order. Queues take turns, each at a rate of 1 / stride. */
typedef struct {
    uint64_t turn, stride;
} TaskQueue;

typedef struct Workers Workers;

/* Its threads lower their priority by `niceness`. */
Workers *workers_start(uv_loop_t *loop, int count, int niceness, Error *error);
/* `queue` may be NULL, for a common one. */
void workers_submit(Workers *workers, Task *task, TaskQueue *queue);
/* Whether any task has yet to be done. */
bool workers_busy(const Workers *workers);
/* Ages the running tasks, and replaces each thread whose task is now past the deadline. */
void workers_watch(Workers *workers, double elapsed, double deadline);
/* How many threads have been replaced. */
int workers_abandoned(const Workers *workers);
/* They must not be busy, and none abandoned. The memory is freed when the loop next runs. */
void workers_stop(Workers *workers);
