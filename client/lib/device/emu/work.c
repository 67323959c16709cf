#include "client/lib/device/emu/work.h"

#include <stdlib.h>
#include <string.h>

#include "client/lib/device/emu/convolve.h"
#include "client/lib/device/emu/fibers.h"

static void read_vector(DType dtype, const void *data, int64_t first, int64_t stride, int64_t count,
                        double *vector) {
    for (int64_t i = 0; i < count; i++)
        vector[i] = dtype_read(dtype, data, first + i * stride);
}

size_t emu_scratch_bytes(const Product *p) {
    return (size_t)((p->m + 1) * p->k) * sizeof(double);
}

static void multiply(const Product *p, double *rows) {
    double *column = rows + p->m * p->k;
    for (int64_t b = 0; b < p->batch; b++) {
        for (int64_t i = 0; i < p->m; i++)
            read_vector(p->dtype, p->a.data, b * p->a.batch_stride + i * p->a.row_stride,
                        p->a.column_stride, p->k, rows + i * p->k);
        for (int64_t j = 0; j < p->n; j++) {
            read_vector(p->dtype, p->b.data, b * p->b.batch_stride + j * p->b.column_stride,
                        p->b.row_stride, p->k, column);
            for (int64_t i = 0; i < p->m; i++) {
                double sum = p->bias ? dtype_read(p->dtype, p->bias, j) : 0;
                for (int64_t k = 0; k < p->k; k++)
                    sum += rows[i * p->k + k] * column[k];
                dtype_write(p->dtype, p->out, (b * p->m + i) * p->n + j, sum);
            }
        }
    }
}

bool emu_work_do(const EmuWork *work, Error *error) {
    const KernelCall *call = &work->call;
    Parameters parameters;
    if (work->kind == EMU_KERNEL)
        return fibers_launch((EmuEntry *)call->kernel.function, call->blocks, call->threads,
                             kernel_parameters(call, call->maps, sizeof(TensorMap), &parameters),
                             error);
    if (work->kind == EMU_CALLBACK)
        return work->callback.run(work->callback.context, error);
    if (work->kind == EMU_PRODUCT)
        multiply(&work->product, work->scratch);
    else if (work->kind == EMU_CONVOLUTION)
        emu_convolve(&work->convolution, work->scratch);
    else
        memcpy(work->to, work->from, work->bytes);
    return true;
}

typedef struct {
    EmuGraph *graph;
    const EmuWork *work;
} Addition;

static void add(void *context) {
    const Addition *a = context;
    Arena *arena = &a->graph->arena;
    EmuWork *kept = arena_copy(arena, a->work, sizeof *kept);
    if (kept->call.word_count)
        kept->call.words =
            arena_copy(arena, kept->call.words, kept->call.word_count * sizeof(uint64_t));
    PUSH(arena, a->graph->work, kept);
}

bool emu_graph_add(EmuGraph *graph, const EmuWork *work, Error *error) {
    return arena_try(&graph->arena, add, &(Addition){graph, work}, error);
}

bool emu_graph_run(const EmuGraph *graph, Error *error) {
    EACH (work, graph->work)
        if (!emu_work_do(work, error))
            return false;
    return true;
}

void emu_graph_free(EmuGraph *graph) {
    EACH (work, graph->work)
        if (work->kind == EMU_CALLBACK)
            work->callback.free(work->callback.context);
    arena_free(&graph->arena);
    free(graph);
}
