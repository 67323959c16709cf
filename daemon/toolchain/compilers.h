/* The two compilers behind toolchain.h. */
#pragma once

#include <string.h>

#include "common/system/paths.h"
#include "common/wire.h"
#include "daemon/compiler/target.h"

typedef struct Nvrtc Nvrtc;

extern const char nvrtc_flags[], cxx_flags[];

/* It stays loaded until the process ends. NULL on failure. */
Nvrtc *nvrtc_load(const Paths *paths, Error *error);
bool nvrtc_build(const Nvrtc *nvrtc, const Target *target, const char *unit, Bytes *binary,
                 Error *error);
bool cxx_build(const char *unit, Bytes *binary, Error *error);

/* Cuts a copy of `flags` at its spaces, and appends the words to `words`. Returns their count. */
static inline int flags_split(char *flags, const char **words, int count) {
    for (char *rest, *word = strtok_r(flags, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        words[count++] = word;
    return count;
}
