#include "daemon/server/workers.h"

#include <stdlib.h>

enum { STACK_BYTES = 8 << 20 }; /* NVRTC recurses deeply */

typedef struct {
    Task *first, *last;
} Queue;

struct Workers {
    uv_async_t wake;
    int unfinished;  /* the loop's alone */
    uv_mutex_t lock; /* over the rest */
    uv_cond_t arrived;
    Queue urgent, ordinary, finished;
    bool stopping;
    int count;
    uv_thread_t threads[];
};

static void push(Queue *queue, Task *task) {
    task->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = task;
    queue->last = task;
}

static Task *pop(Queue *queue) {
    Task *task = queue->first;
    queue->first = task ? task->next : NULL;
    return task;
}

static void work(void *context) {
    Workers *w = context;
    uv_mutex_lock(&w->lock);
    while (!w->stopping) {
        Task *task = pop(w->urgent.first ? &w->urgent : &w->ordinary);
        if (!task) {
            uv_cond_wait(&w->arrived, &w->lock);
            continue;
        }
        uv_mutex_unlock(&w->lock);
        task->run(task);
        uv_mutex_lock(&w->lock);
        push(&w->finished, task);
        uv_async_send(&w->wake);
    }
    uv_mutex_unlock(&w->lock);
}

static void finish_tasks(uv_async_t *wake) {
    Workers *w = wake->data;
    uv_mutex_lock(&w->lock);
    Queue finished = w->finished;
    w->finished = (Queue){0};
    uv_mutex_unlock(&w->lock);
    for (Task *task; (task = pop(&finished));) {
        w->unfinished--;
        if (task->done)
            task->done(task);
    }
}

Workers *workers_start(uv_loop_t *loop, int count, Error *error) {
    Workers *w = calloc(1, sizeof *w + (size_t)count * sizeof *w->threads);
    int result = w ? uv_async_init(loop, &w->wake, finish_tasks) : UV_ENOMEM;
    if (result != 0) {
        free(w);
        error_set(error, ERROR_SYSTEM, "cannot start workers: %s", uv_strerror(result));
        return NULL;
    }
    w->wake.data = w;
    uv_mutex_init(&w->lock);
    uv_cond_init(&w->arrived);
    const uv_thread_options_t options = {UV_THREAD_HAS_STACK_SIZE, STACK_BYTES};
    while (w->count < count &&
           !(result = uv_thread_create_ex(&w->threads[w->count], &options, work, w)))
        w->count++;
    if (w->count)
        return w;
    workers_stop(w);
    error_set(error, ERROR_SYSTEM, "cannot start a thread: %s", uv_strerror(result));
    return NULL;
}

void workers_submit(Workers *w, Task *task, bool urgent) {
    w->unfinished++;
    uv_mutex_lock(&w->lock);
    push(urgent ? &w->urgent : &w->ordinary, task);
    uv_cond_signal(&w->arrived);
    uv_mutex_unlock(&w->lock);
}

bool workers_busy(const Workers *w) {
    return w->unfinished > 0;
}

static void release(uv_handle_t *wake) {
    free(wake->data);
}

void workers_stop(Workers *w) {
    uv_mutex_lock(&w->lock);
    w->stopping = true;
    uv_cond_broadcast(&w->arrived);
    uv_mutex_unlock(&w->lock);
    for (int i = 0; i < w->count; i++)
        uv_thread_join(&w->threads[i]);
    uv_mutex_destroy(&w->lock);
    uv_cond_destroy(&w->arrived);
    uv_close((uv_handle_t *)&w->wake, release);
}
