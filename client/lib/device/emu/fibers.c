/* A fiber takes one kernel thread after another, and a new fiber is made only when all are waiting.
 * So a kernel without barriers runs as a plain loop. */
#include "client/lib/device/emu/fibers.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define SANITIZER(call) call
#else
#define SANITIZER(call)
#endif

enum { WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 256 << 10 };

typedef struct {
    unsigned arrived, round;
} Meeting;

typedef struct {
    ucontext_t full;
    void *quick[5]; /* for __builtin_setjmp; empty until the context is first left */
} Context;

typedef struct {
    Context context;
    char *stack;
    unsigned thread;
    const unsigned *awaited; /* NULL while it has no thread */
    unsigned seen;           /* it goes on once that is something else */
} Fiber;

typedef struct {
    EmuBlock block; /* first, so that the kernel's callbacks find the rest */
    EmuEntry *entry;
    unsigned threads, started, finished, fiber_count;
    Meeting barrier, warps[MAX_THREADS / WARP];
    /* By the round's parity: a thread may be one shuffle ahead of another. */
    unsigned long long offered[2][MAX_THREADS];
    Context scheduler;
    const void *scheduler_stack;
    size_t scheduler_stack_bytes;
    Fiber *running, *fibers[MAX_THREADS];
} Machine;

static _Thread_local Machine *starting;
static Machine *_Atomic spare; /* making the fibers' stacks would take most of a launch's time */

/* swapcontext() makes a system call, which would be most of a reduction's time. The sanitizers
 * can follow nothing else, though. */
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
__attribute__((noinline)) static void enter(Context *to) {
    if (to->quick[1])
        __builtin_longjmp(to->quick, 1);
    setcontext(&to->full);
}

static void switch_context(Context *from, Context *to) {
    if (!__builtin_setjmp(from->quick))
        enter(to);
}
#else
static void switch_context(Context *from, Context *to) {
    swapcontext(&from->full, &to->full);
}
#endif

static void yield(Machine *m) {
    SANITIZER(void *saved;
              __sanitizer_start_switch_fiber(&saved, m->scheduler_stack, m->scheduler_stack_bytes));
    switch_context(&m->running->context, &m->scheduler);
    SANITIZER(
        __sanitizer_finish_switch_fiber(saved, &m->scheduler_stack, &m->scheduler_stack_bytes));
}

static void resume(Machine *m, Fiber *fiber) {
    starting = m;
    m->running = fiber;
    m->block.thread.x = fiber->thread;
    SANITIZER(void *saved; __sanitizer_start_switch_fiber(&saved, fiber->stack, STACK_BYTES));
    switch_context(&m->scheduler, &fiber->context);
    SANITIZER(__sanitizer_finish_switch_fiber(saved, NULL, NULL));
}

static void run_threads(void) {
    Machine *m = starting;
    SANITIZER(
        __sanitizer_finish_switch_fiber(NULL, &m->scheduler_stack, &m->scheduler_stack_bytes));
    for (Fiber *self = m->running;; yield(m)) {
        for (; m->started < m->threads; m->finished++) {
            m->block.thread.x = self->thread = m->started++;
            m->entry(&m->block);
        }
        self->awaited = NULL;
    }
}

static void await_change(EmuBlock *block, const unsigned *word) {
    Machine *m = (Machine *)block;
    m->running->awaited = word;
    m->running->seen = *word;
    yield(m);
}

static void meet(Machine *m, Meeting *meeting, unsigned expected) {
    if (++meeting->arrived < expected) {
        await_change(&m->block, &meeting->round);
    } else {
        meeting->arrived = 0;
        meeting->round++;
    }
}

static void barrier(EmuBlock *block) {
    Machine *m = (Machine *)block;
    meet(m, &m->barrier, m->threads);
}

static unsigned long long shuffle(EmuBlock *block, unsigned long long value, int source) {
    Machine *m = (Machine *)block;
    unsigned thread = block->thread.x, warp = thread / WARP, parity = m->warps[warp].round % 2;
    m->offered[parity][thread] = value;
    meet(m, &m->warps[warp], WARP);
    return m->offered[parity][warp * WARP + (unsigned)source % WARP];
}

static Fiber *new_fiber(Machine *m) {
    Fiber *fiber = calloc(1, sizeof *fiber);
    char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (!fiber || stack == MAP_FAILED) {
        if (stack != MAP_FAILED)
            munmap(stack, STACK_BYTES);
        free(fiber);
        return NULL;
    }
    m->fibers[m->fiber_count++] = fiber;
    fiber->stack = stack;
    return fiber;
}

static void prime(Fiber *fiber) {
    getcontext(&fiber->context.full);
    fiber->context.full.uc_stack = (stack_t){.ss_sp = fiber->stack, .ss_size = STACK_BYTES};
    makecontext(&fiber->context.full, run_threads, 0);
    /* AddressSanitizer would otherwise wipe what it knows of this stack at every switch. */
    fiber->context.full.uc_stack = (stack_t){0};
}

static bool run_block(Machine *m, Error *error) {
    for (m->started = m->finished = 0; m->finished < m->threads;) {
        bool moved = false;
        for (unsigned i = 0; i < m->fiber_count && i < m->threads; i++) {
            Fiber *fiber = m->fibers[i];
            if (fiber->awaited ? *fiber->awaited != fiber->seen : m->started < m->threads) {
                resume(m, fiber);
                moved = true;
            }
        }
        if (moved)
            continue;
        if (m->started == m->threads)
            return error_set(error, ERROR_DEVICE,
                             "some threads wait at a barrier that others skip");
        Fiber *fiber = new_fiber(m);
        if (!fiber)
            return error_set(error, ERROR_MEMORY, "out of memory");
        prime(fiber);
    }
    return !m->block.failure || error_set(error, ERROR_DEVICE, "%s", m->block.failure);
}

static void free_machine(Machine *m) {
    for (unsigned i = 0; m && i < m->fiber_count; i++) {
        SANITIZER(__asan_unpoison_memory_region(m->fibers[i]->stack, STACK_BYTES));
        munmap(m->fibers[i]->stack, STACK_BYTES);
        free(m->fibers[i]);
    }
    free(m);
}

bool fibers_launch(EmuEntry *entry, int64_t blocks, unsigned threads, void **parameters,
                   Error *error) {
    if (threads > MAX_THREADS)
        return error_set(error, ERROR_DEVICE, "a block of %u threads is too large", threads);
    Machine *m = atomic_exchange(&spare, NULL);
    if (!m && !(m = calloc(1, sizeof *m)))
        return error_set(error, ERROR_MEMORY, "out of memory");
    m->block = (EmuBlock){.parameters = parameters,
                          .barrier = barrier,
                          .shuffle = shuffle,
                          .await_change = await_change};
    m->entry = entry;
    m->threads = threads;
    bool done = true;
    /* Backwards, so that a kernel that leans on the order of its blocks is found out. */
    for (int64_t block = blocks - 1; done && block >= 0; block--) {
        m->block.block.x = (unsigned)block;
        done = run_block(m, error);
    }
    free_machine(done ? atomic_exchange(&spare, m) : m);
    return done;
}
