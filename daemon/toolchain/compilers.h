/* The two compilers behind toolchain.h. */
#pragma once

#include "daemon/toolchain/toolchain.h"

typedef struct Nvrtc Nvrtc;

extern const char nvrtc_flags[], host_flags[];

/* It stays loaded until the process ends. NULL on failure. */
Nvrtc *nvrtc_load(const Places *places, Error *error);
bool nvrtc_build(const Nvrtc *nvrtc, const char *architecture, const char *unit, Bytes *binary,
                 Error *error);
bool host_build(const char *unit, Bytes *binary, Error *error);

/* Cuts a copy of `flags` at its spaces, and appends the words to `words`. Returns their count. */
int flags_split(char *flags, const char **words, int count);
