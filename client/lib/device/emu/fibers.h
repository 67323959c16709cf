/* Runs a kernel's threads on the calling thread, one block after another. A kernel thread runs
 * until it ends or waits for others at a barrier or a shuffle. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "kernels/emu_abi.h"

typedef void EmuEntry(EmuBlock *block);

/* Fails if an index was out of bounds, or if threads wait for one that will never come. */
bool fibers_launch(EmuEntry *entry, int64_t blocks, unsigned threads, void **parameters,
                   Error *error);
