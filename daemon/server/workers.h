/* Threads for work that would hold up the loop. They are not libuv's shared pool, whose threads
 * are few and have small stacks. */
#pragma once

#include <uv.h>

#include "common/error.h"

/* Embed it in whatever the task is about. */
typedef struct Task Task;
struct Task {
    void (*run)(Task *task);  /* on a worker */
    void (*done)(Task *task); /* afterwards, on the loop's thread; may be NULL */
    Task *next;
};

typedef struct Workers Workers;

Workers *workers_start(uv_loop_t *loop, int count, Error *error);
/* An urgent task is short, and goes ahead of those that wait. */
void workers_submit(Workers *workers, Task *task, bool urgent);
/* Whether any task has yet to be done. */
bool workers_busy(const Workers *workers);
/* They must not be busy. The memory is freed when the loop next runs. */
void workers_stop(Workers *workers);
