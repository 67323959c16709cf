#include "client/lib/run/trial.h"

#include <math.h>

#include "client/lib/host/plain.h"
#include "client/lib/run/executor.h"
#include "common/log.h"

enum { NOISE_WORDS = 1 << 15, ROUNDS = 5, MOST_REPEATS = 32 };

static const double ROUND_SECONDS = 1e-3; /* of each alternative */

typedef struct {
    Executor executor;
    const Gcd__Choice *choice;
    size_t first, end; /* the steps at hand */
    int repeats;
} Trial;

/* A card's clock depends on its data. In any float type these are small and finite. */
static void fill_with_noise(Executor *e) {
    uint16_t *noise = NEW_ARRAY(e->arena, uint16_t, NOISE_WORDS);
    for (uint32_t i = 0, state = 1; i < NOISE_WORDS; i++, state = state * 1664525 + 1013904223)
        noise[i] = (uint16_t)(0x3c00 | (state >> 16 & 0x837f));
    const DeviceMethods *methods = e->device->methods;
    for (uint32_t b = 0; b < e->fit.plan->n_buffers; b++) {
        char *data = e->buffers[b].data;
        size_t bytes = executor_buffer_bytes(e, b),
               done = bytes < 2 * NOISE_WORDS ? bytes : 2 * NOISE_WORDS;
        executor_require(e, methods->copy(e->device, data, noise, done, &e->cause));
        for (; done < bytes; done *= 2)
            executor_require(e, methods->queue_copy(e->device, data + done, data,
                                                    done < bytes - done ? done : bytes - done,
                                                    e->stream, &e->cause));
    }
}

static void set_up(void *context) {
    Executor *e = context;
    e->buffers = NEW_ARRAY(e->arena, Memory, e->fit.plan->n_buffers);
    for (uint32_t b = 0; b < e->fit.plan->n_buffers; b++)
        executor_allocate(e, b);
    fill_with_noise(e);
}

static void repeat_steps(void *context) {
    Trial *t = context;
    for (int turn = 0; turn < t->repeats; turn++)
        for (size_t i = t->first; i < t->end; i++)
            executor_step(&t->executor, t->executor.fit.plan->steps[i]);
}

/* Of one repeat. */
static double time_steps(Trial *t, int repeats) {
    Executor *e = &t->executor;
    const DeviceMethods *methods = e->device->methods;
    Error error;
    t->repeats = repeats;
    void *start = methods->mark(e->device, e->stream);
    bool ran = arena_try(e->arena, repeat_steps, t, &error);
    void *end = methods->mark(e->device, e->stream);
    executor_release(e, &e->scratch_memory);
    if (!ran)
        log_line(LOG_INFO, "an alternative for %s cannot run: %s", t->choice->subject,
                 error.message);
    ran =
        methods->copy(e->device, &(char){0}, e->buffers[0].data, 1, &error) && ran && start && end;
    double seconds = ran ? methods->seconds_between(e->device, start, end) : -1;
    if (start)
        methods->unmark(e->device, start);
    if (end)
        methods->unmark(e->device, end);
    return seconds < 0 ? INFINITY : seconds / repeats;
}

/* They take turns, since the clock drifts. Round 0 warms up, round 1 finds how often to repeat, and
 * the others count. On `emu` all takes no time.
 */
static void race(Trial *t, double *seconds) {
    const Gcd__Choice *choice = t->choice;
    int repeats = 1;
    for (int round = 0; round <= ROUNDS && (!round || seconds[0] > 0); round++) {
        t->end = choice->trial->n_buffers;
        for (size_t i = 0; i < choice->n_alternatives; i++) {
            t->first = t->end;
            t->end += choice->alternatives[i]->steps;
            if (round && !isfinite(seconds[i]))
                continue;
            double taken = time_steps(t, repeats);
            seconds[i] = round > 2 ? seconds[i] + (taken - seconds[i]) / (round - 1) : taken;
        }
        if (round == 1)
            repeats = (int)fmin(1 + ROUND_SECONDS /
                                        seconds[plan_fastest(seconds, choice->n_alternatives)],
                                MOST_REPEATS);
    }
}

void trial_run(Device *device, const Variant *variant, const Gcd__Choice *choice, double *seconds) {
    Arena arena = {0};
    Error error;
    for (size_t i = 0; i < choice->n_alternatives; i++)
        seconds[i] = INFINITY;
    if (!device->methods->enter(device, &error))
        return;
    PlainHost host = host_plain(device, NULL);
    Trial t = {{{executor_allocate_scratch},
                &arena,
                device,
                &host.base,
                NULL,
                &(Invocation){0},
                {.variant = variant, .plan = choice->trial}},
               choice};
    if (arena_try(&arena, set_up, &t.executor, &error))
        race(&t, seconds);
    else
        log_line(LOG_INFO, "cannot time %s: %s", choice->subject, error.message);
    for (uint32_t b = 0; t.executor.buffers && b < choice->trial->n_buffers; b++)
        executor_free(&t.executor, b);
    device->methods->leave(device);
    arena_free(&arena);
}
