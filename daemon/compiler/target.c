#include "daemon/compiler/target.h"

#include <stdio.h>
#include <string.h>

#include "common/arena.h"

/* From the CUDA programming guide's table of compute capabilities. The emulator takes sm_90's
 * limits, so that it runs the very kernels that an H100 would. */
static const Target targets[] = {
    {"sm_80", false, 108, 2048, 1024, 65536},  {"sm_86", false, 84, 1536, 1024, 65536},
    {"sm_87", false, 16, 1536, 1024, 65536},   {"sm_89", false, 142, 1536, 1024, 65536},
    {"sm_90", false, 132, 2048, 1024, 65536},  {"sm_100", false, 148, 2048, 1024, 65536},
    {"sm_103", false, 160, 2048, 1024, 65536}, {"sm_120", false, 188, 1536, 1024, 65536},
    {"sm_121", false, 48, 1536, 1024, 65536},  {"emu", true, 132, 2048, 1024, 65536},
};

const Target *target_named(const char *name, Error *error) {
    char known[COUNT_OF(targets) * 16];
    size_t length = 0;
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        if (!strcmp(targets[i].name, name))
            return &targets[i];
        length += (size_t)snprintf(known + length, sizeof known - length, " %s", targets[i].name);
    }
    error_set(error, ERROR_UNSUPPORTED, "unknown target '%.40s'; the targets are:%s", name, known);
    return NULL;
}
