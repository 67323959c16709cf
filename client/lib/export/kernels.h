/* Compiling ahead of time all that the calls of an exported graph will ask for. */
#pragma once

#include "client/lib/program/program.h"

/* Adds a variant for each size class to a new program, and packs them all as a Kernels message.
 * Fails the arena. */
Bytes kernels_pack(Arena *arena, Program *program);
