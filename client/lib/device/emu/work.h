/* The emulator's pieces of work, and its graphs: lists of them with their addresses baked in. */
#pragma once

#include "client/lib/device/device.h"

typedef struct {
    enum { EMU_KERNEL, EMU_PRODUCT, EMU_CONVOLUTION, EMU_COPY, EMU_CALLBACK } kind;
    KernelCall call;
    Product product;
    Convolution convolution;
    double *scratch;
    void *to;
    const void *from;
    size_t bytes;
    Callback callback;
} EmuWork;

/* Zero-initialise it to get an empty graph. */
typedef struct {
    Arena arena;
    LIST(EmuWork *) work;
} EmuGraph;

size_t emu_scratch_bytes(const Product *product);
bool emu_work_do(const EmuWork *work, Error *error);
bool emu_graph_add(EmuGraph *graph, const EmuWork *work, Error *error);
bool emu_graph_run(const EmuGraph *graph, Error *error);
void emu_graph_free(EmuGraph *graph);
