#include "client/lib/run/replay/gauge.h"

#include "common/log.h"

enum {
    MOST_SAMPLES = 16,
    ENOUGH_POINTS = 4, /* in a row, since a first call or a stall makes any plan look host-bound */
    /* A launch blocks once the driver's queue is full, which takes about 1,000. The host would then
     * seem as slow as the GPU, so only a call's first launches are timed. */
    TIMED_LAUNCHES = 256,
};

/* A graph closes a gap of about a microsecond between kernels, however fast the host is. That is
 * 5% of a kernel of this length. */
static const double SHORT_LAUNCH_SECONDS = 20e-6;
/* Shares of the GPU's time. At the lower one the rest of the caller's step may still starve it. */
static const double HOST_BOUND = 0.85, NEARLY_HOST_BOUND = 0.5;

void gauge_drop_marks(Gauge *g, Device *device) {
    if (g->start)
        device->methods->unmark(device, g->start);
    if (g->end)
        device->methods->unmark(device, g->end);
    g->start = g->end = NULL;
}

/* The time between the marks includes any that the GPU spent waiting for the host. */
static int points_for(const Gauge *g, double gpu_seconds) {
    double host_seconds = g->host_seconds;
    if (g->launches > TIMED_LAUNCHES)
        host_seconds *= (double)g->launches / TIMED_LAUNCHES;
    log_line(LOG_DEBUG, "%zu launches took the host %.0f us and the GPU %.0f us; it %s",
             g->launches, host_seconds * 1e6, gpu_seconds * 1e6,
             g->has_caught_up ? "had caught up" : "was behind");
    if (gpu_seconds <= SHORT_LAUNCH_SECONDS * (double)g->launches)
        return ENOUGH_POINTS;
    if (!g->has_caught_up || host_seconds < NEARLY_HOST_BOUND * gpu_seconds)
        return 0;
    return host_seconds < HOST_BOUND * gpu_seconds ? 1 : 2;
}

Verdict gauge_begin_call(Gauge *g, const Executor *e) {
    Device *device = e->device;
    if (g->end) {
        if (!device->methods->has_reached(device, g->end))
            return UNDECIDED;
        double gpu_seconds = device->methods->seconds_between(device, g->start, g->end);
        int points = gpu_seconds < 0 ? 0 : points_for(g, gpu_seconds);
        g->points = points ? g->points + points : 0;
        gauge_drop_marks(g, device);
    }
    if (g->points >= ENOUGH_POINTS)
        return WORTH_RECORDING;
    if (g->samples == MOST_SAMPLES)
        return NOT_WORTH_RECORDING;
    *g = (Gauge){device->methods->mark(device, e->stream), .samples = g->samples + 1,
                 .points = g->points};
    g->clock = log_clock();
    return UNDECIDED;
}

static bool is_measuring(const Gauge *g) {
    return g->start && !g->end;
}

/* No graph would save an opaque step's time, but for a Triton kernel's. */
void gauge_note_step(Gauge *g, const Executor *e) {
    if (!is_measuring(g))
        return;
    StepKind kind = step_kind(e->step);
    bool is_launch =
        kind == STEP_OPAQUE ? step_is_triton(e->step) : kind != STEP_ALLOCATE && kind != STEP_FREE;
    double before = g->clock;
    g->clock = log_clock();
    if (g->launches < TIMED_LAUNCHES && (is_launch || kind != STEP_OPAQUE))
        g->host_seconds += g->clock - before;
    if (is_launch && ++g->launches == TIMED_LAUNCHES)
        g->has_caught_up = e->device->methods->has_reached(e->device, g->start);
}

void gauge_end_call(Gauge *g, const Executor *e, bool done) {
    Device *device = e->device;
    if (!is_measuring(g))
        return;
    if (done && g->launches < TIMED_LAUNCHES)
        g->has_caught_up = device->methods->has_reached(device, g->start);
    if (!done || !(g->end = device->methods->mark(device, e->stream)))
        gauge_drop_marks(g, device);
}
