/* Between a kernel built for the emulator and libgcd, which runs it. */
#pragma once

/* Exported models hold such kernels. Rename this with any change but an addition, and libgcd will
 * compile an earlier export again. */
#define EMU_ENTRY "gcd_emu_thread"

/* libgcd keeps `thread` up to date as it switches between a block's threads. */
typedef struct EmuBlock {
    struct {
        unsigned x;
    } block, thread;
    void **parameters;
    void (*barrier)(struct EmuBlock *self);
    unsigned long long (*shuffle)(struct EmuBlock *self, unsigned long long value, int source);
    const char *failure;
    void (*await_change)(struct EmuBlock *self, const unsigned *word);
} EmuBlock;

typedef struct {
    const void *data;
    long long sizes[4], strides[4];
    unsigned box_rows;
} EmuTensorMap;
