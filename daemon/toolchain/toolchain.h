/* Turns a kernel's source into something that libgcd can load: a cubin by NVRTC, PTX for a card
 * that NVRTC does not know, or for `emu` a shared object by the system's C++ compiler. Any number
 * of threads may build at once. */
#pragma once

#include "common/system/paths.h"
#include "common/wire.h"
#include "daemon/compiler/target.h"

typedef struct Toolchain Toolchain;

/* Loads nothing yet. NULL if memory is short. */
Toolchain *toolchain_new(const Paths *paths);
void toolchain_free(Toolchain *toolchain);
/* Pays for loading NVRTC ahead of the first request. */
void toolchain_warm(Toolchain *toolchain);

/* The whole text that is compiled for a kernel. */
char *toolchain_unit(Arena *arena, const Target *target, const char *kernel);
/* All else that a binary depends on: the compiler, its version and its flags. */
const char *toolchain_identity(const Toolchain *toolchain, const Target *target);
/* The caller frees binary->data. */
bool toolchain_build(Toolchain *toolchain, const Target *target, const char *unit, Bytes *binary,
                     Error *error);
