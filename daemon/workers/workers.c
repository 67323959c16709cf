#include "daemon/workers/workers.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { STACK_BYTES = 8 << 20 /* NVRTC recurses deeply */, LOWEST_PRIORITY = 19 };

typedef struct {
    Workers *pool;
    uv_thread_t thread;
    id_t id;
    Task *task;
    double age; /* of its task, in seconds */
    bool abandoned;
} Worker;

struct Workers {
    uv_async_t wake;
    int unfinished, abandoned; /* the loop's alone */
    int count, priority;
    uv_mutex_t lock; /* over the rest */
    uv_cond_t arrived;
    Task *waiting, *finished; /* heaps, by turn */
    uint64_t turn;            /* of the last task to start */
    TaskQueue common;
    bool stopping;
    Worker *workers[]; /* NULL where a thread could not be started */
};

/* Of two skew heaps. */
static Task *merge(Task *a, Task *b) {
    Task *root, **link = &root;
    while (a && b) {
        Task *first = b->turn < a->turn ? b : a, *other = first == a ? b : a;
        *link = first;
        a = first->right;
        b = other;
        first->right = first->left;
        link = &first->left;
    }
    *link = a ? a : b;
    return root;
}

static void push(Task **heap, Task *task) {
    task->left = task->right = NULL;
    *heap = merge(*heap, task);
}

static Task *pop(Task **heap) {
    Task *task = *heap;
    *heap = task ? merge(task->left, task->right) : NULL;
    return task;
}

static void take_tasks(void *context) {
    Worker *self = context;
    Workers *w = self->pool;
    uv_mutex_lock(&w->lock);
    self->id = (id_t)syscall(SYS_gettid);
    setpriority(PRIO_PROCESS, self->id, w->priority); /* on Linux, of this thread alone */
    while (!w->stopping) {
        Task *task = self->task = pop(&w->waiting);
        if (!task) {
            uv_cond_wait(&w->arrived, &w->lock);
            continue;
        }
        self->age = 0;
        w->turn = task->turn;
        uv_mutex_unlock(&w->lock);
        task->run(task);
        uv_mutex_lock(&w->lock);
        if (self->abandoned)
            break;
        push(&w->finished, task);
        uv_async_send(&w->wake);
    }
    uv_mutex_unlock(&w->lock);
}

static void finish_tasks(uv_async_t *wake) {
    Workers *w = wake->data;
    uv_mutex_lock(&w->lock);
    Task *finished = w->finished;
    w->finished = NULL;
    uv_mutex_unlock(&w->lock);
    for (Task *task; (task = pop(&finished));) {
        w->unfinished--;
        if (task->done)
            task->done(task);
    }
}

static int start_thread(Workers *w, int position) {
    const uv_thread_options_t options = {UV_THREAD_HAS_STACK_SIZE, STACK_BYTES};
    Worker *worker = malloc(sizeof *worker);
    if (worker)
        *worker = (Worker){w};
    int result =
        worker ? uv_thread_create_ex(&worker->thread, &options, take_tasks, worker) : UV_ENOMEM;
    if (result != 0)
        free(worker);
    w->workers[position] = result == 0 ? worker : NULL;
    return result;
}

Workers *workers_start(uv_loop_t *loop, int count, int niceness, Error *error) {
    Workers *w = calloc(1, sizeof *w + (size_t)count * sizeof *w->workers);
    int result = w ? uv_async_init(loop, &w->wake, finish_tasks) : UV_ENOMEM;
    if (result != 0) {
        free(w);
        error_set(error, ERROR_SYSTEM, "cannot start workers: %s", uv_strerror(result));
        return NULL;
    }
    w->wake.data = w;
    w->count = count;
    w->priority = getpriority(PRIO_PROCESS, 0) + niceness;
    w->common.stride = 1;
    uv_mutex_init(&w->lock);
    uv_cond_init(&w->arrived);
    for (int i = 0; i < count && result == 0; i++)
        result = start_thread(w, i);
    if (w->workers[0])
        return w;
    workers_stop(w);
    error_set(error, ERROR_SYSTEM, "cannot start a thread: %s", uv_strerror(result));
    return NULL;
}

void workers_submit(Workers *w, Task *task, TaskQueue *queue) {
    queue = queue ? queue : &w->common;
    w->unfinished++;
    uv_mutex_lock(&w->lock);
    task->turn = queue->turn = (queue->turn > w->turn ? queue->turn : w->turn) + queue->stride;
    push(&w->waiting, task);
    uv_cond_signal(&w->arrived);
    uv_mutex_unlock(&w->lock);
}

bool workers_busy(const Workers *w) {
    return w->unfinished > 0;
}

/* Returns its task if it is given up. */
static Task *watch(Workers *w, Worker *worker, double elapsed, double deadline) {
    uv_mutex_lock(&w->lock);
    Task *task = worker->task;
    worker->abandoned = task && task->overdue && worker->age >= deadline;
    worker->age += elapsed;
    if (worker->abandoned) {
        setpriority(PRIO_PROCESS, worker->id, LOWEST_PRIORITY);
        pthread_detach(worker->thread);
    }
    uv_mutex_unlock(&w->lock);
    return worker->abandoned ? task : NULL;
}

void workers_watch(Workers *w, double elapsed, double deadline) {
    for (int i = 0; i < w->count; i++) {
        Task *overdue = w->workers[i] ? watch(w, w->workers[i], elapsed, deadline) : NULL;
        if (overdue || !w->workers[i])
            start_thread(w, i);
        if (overdue) {
            w->unfinished--;
            w->abandoned++;
            overdue->overdue(overdue);
        }
    }
}

int workers_abandoned(const Workers *w) {
    return w->abandoned;
}

static void release(uv_handle_t *wake) {
    free(wake->data);
}

void workers_stop(Workers *w) {
    uv_mutex_lock(&w->lock);
    w->stopping = true;
    uv_cond_broadcast(&w->arrived);
    uv_mutex_unlock(&w->lock);
    for (int i = 0; i < w->count; i++) {
        if (w->workers[i])
            uv_thread_join(&w->workers[i]->thread);
        free(w->workers[i]);
    }
    uv_mutex_destroy(&w->lock);
    uv_cond_destroy(&w->arrived);
    uv_close((uv_handle_t *)&w->wake, release);
}
