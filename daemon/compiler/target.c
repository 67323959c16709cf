#include "daemon/compiler/target.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "common/arena.h"

enum { FIRST = 80, LAST = 299, EMULATED = 90 }; /* compute capabilities */
enum { LARGE = 64 };                            /* processors */

/* From the CUDA programming guide's table of compute capabilities, in rising order. */
static const Target rows[] = {
    {80, 108, 2048, 1024, 65536, 163 << 10},  {86, 84, 1536, 1024, 65536, 99 << 10},
    {87, 16, 1536, 1024, 65536, 163 << 10},   {89, 142, 1536, 1024, 65536, 99 << 10},
    {90, 132, 2048, 1024, 65536, 227 << 10},  {100, 148, 2048, 1024, 65536, 227 << 10},
    {103, 160, 2048, 1024, 65536, 227 << 10}, {110, 20, 1536, 1024, 65536, 227 << 10},
    {120, 188, 1536, 1024, 65536, 99 << 10},  {121, 48, 1536, 1024, 65536, 99 << 10},
};

static Target targets[LAST - FIRST + 2]; /* each capability, and then the emulator */

/* A card without a row takes that of the nearest large card below it.
 * The emulator takes sm_90's, so that it runs the very kernels that an H100 would. */
static void fill_targets(void) {
    for (int capability = FIRST; capability <= LAST; capability++) {
        Target *target = &targets[capability - FIRST];
        for (size_t i = 0; i < COUNT_OF(rows); i++)
            if (rows[i].capability == capability ||
                (rows[i].capability < capability && rows[i].processors >= LARGE))
                *target = rows[i];
        target->capability = capability;
        snprintf(target->name, sizeof target->name, "sm_%d", capability);
    }
    Target *emulator = &targets[COUNT_OF(targets) - 1];
    *emulator = targets[EMULATED - FIRST];
    emulator->emulated = true;
    snprintf(emulator->name, sizeof emulator->name, "emu");
}

const Target *target_named(const char *name, Error *error) {
    static pthread_once_t filled = PTHREAD_ONCE_INIT;
    pthread_once(&filled, fill_targets);
    for (size_t i = 0; i < COUNT_OF(targets); i++)
        if (!strcmp(targets[i].name, name))
            return &targets[i];
    char known[COUNT_OF(rows) * 16];
    size_t length = 0;
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        length +=
            (size_t)snprintf(known + length, sizeof known - length, " sm_%d", rows[i].capability);
    error_set(error, ERROR_UNSUPPORTED,
              "unknown target '%.40s'; the targets are:%s emu, and any other card after sm_%d",
              name, known, FIRST);
    return NULL;
}
