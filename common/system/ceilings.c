#include "common/system/ceilings.h"

#include <math.h>
#include <sched.h>
#include <sys/resource.h>

#include "common/arena.h"
#include "common/settings.h"

static const struct {
    int resource;
    rlim_t enough;
} limits[] = {
    {RLIMIT_AS, RLIM_INFINITY},  {RLIMIT_DATA, RLIM_INFINITY}, {RLIMIT_FSIZE, RLIM_INFINITY},
    {RLIMIT_CPU, RLIM_INFINITY}, {RLIMIT_STACK, 8 << 20},      {RLIMIT_NPROC, 4096},
    {RLIMIT_NOFILE, 4096},
};

_Static_assert(CEILINGS == COUNT_OF(limits) + 3, "the deadline, the priority and the cores follow");

Ceilings ceilings_read(CeilingsKind kind, double deadline) {
    enum { ENOUGH_DEADLINE = 300, LOWEST_PRIORITY = 19 };
    Ceilings ceilings;
    uint64_t *next = ceilings.at;
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
        getrlimit(limits[i].resource, &limit);
        rlim_t value = kind == CEILINGS_IN_FORCE ? limit.rlim_cur : limit.rlim_max;
        *next++ = value < limits[i].enough ? value : limits[i].enough;
    }
    cpu_set_t cores;
    *next++ = (uint64_t)(1e3 * fmin(deadline, ENOUGH_DEADLINE));
    *next++ = (uint64_t)(LOWEST_PRIORITY - fmax(0, getpriority(PRIO_PROCESS, 0)));
    *next = sched_getaffinity(0, sizeof cores, &cores) == 0
                ? (uint64_t)fmin(CPU_COUNT(&cores), USEFUL_WORKERS)
                : USEFUL_WORKERS;
    return ceilings;
}

/* A stack that is too large does harm of its own, so no limit goes past what is enough. */
void ceilings_lift(void) {
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        struct rlimit limit;
        if (getrlimit(limits[i].resource, &limit) != 0 || limit.rlim_cur >= limits[i].enough)
            continue;
        limit.rlim_cur = limit.rlim_max < limits[i].enough ? limit.rlim_max : limits[i].enough;
        setrlimit(limits[i].resource, &limit);
    }
}

bool ceilings_are_below(const Ceilings *own, const uint64_t *others, size_t count) {
    for (size_t i = 0; i < count && i < CEILINGS; i++)
        if (own->at[i] != others[i])
            return own->at[i] < others[i];
    return false;
}
