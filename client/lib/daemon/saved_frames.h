/* Where torch_gcd saves frames under GCD_RESTORE. They are one user's own code, so they never
 * pass through a daemon. */
#pragma once

#include <limits.h>

#include "common/error.h"

typedef struct {
    char dir[PATH_MAX];
    long long most_bytes;
} SavedFrames;

/* Makes the directory if it is missing. The caller must check whose it is. */
bool saved_frames_open(SavedFrames *frames, Error *error);
/* Drops all of this user's. */
bool saved_frames_clear(Error *error);
