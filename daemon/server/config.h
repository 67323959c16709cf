/* What this daemon runs with: its settings, each from a flag, the environment or the machine. */
#pragma once

#include <sys/types.h>

#include "common/settings.h"
#include "common/system/paths.h"
#include "common/wire.h"

typedef struct {
    Arena arena;
    PathHints hints;                   /* from flags */
    Setting settings[DAEMON_SETTINGS]; /* those from flags are here beforehand */
    Paths paths;
    Gcd__Setting *shown[DAEMON_SETTINGS];
    bool is_shared; /* with `group` */
    gid_t group;
} Config;

bool config_read(Config *config, Error *error);
