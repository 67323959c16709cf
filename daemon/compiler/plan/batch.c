/* Kernels with one source that do not depend on each other become parts of one launch: an
 * optimizer's work on each parameter, say. A kernel moves ahead to join an earlier one, so it does
 * that only if it holds next to no memory for longer. */
#include <string.h>

#include "daemon/compiler/plan/plan.h"

enum { MAX_HELD_BYTES = 64 << 10 };

static size_t most_parts(const Kernel *kernel) {
    return MAX_TABLE_WORDS / (1 + kernel->buffers.count + kernel->integers.count);
}

/* Few capacities make few sources. */
int batch_capacity(const Batch *batch) {
    size_t capacity = 8, most = most_parts(batch->kernels.at[0]);
    while (capacity < batch->kernels.count)
        capacity *= 4;
    return batch->kernels.count == 1 ? 0 : (int)(capacity < most ? capacity : most);
}

static bool may_move_ahead(const Fusion *f, const Group *group) {
    double held = 0;
    EACH (member, group->members) {
        const NodeFacts *facts = &f->of[member->id];
        if (facts->escapes && !facts->returned && member->op != OP_WRITE)
            held += (double)expr_hint(ir_numel(f->p, member)) * dtype_info(member->dtype)->bytes;
    }
    return held <= MAX_HELD_BYTES;
}

/* The last position that the group must follow. `last_reads` is by input. */
static int find_latest(const Fusion *f, const Group *group, const int *last_reads) {
    int latest = -1;
    EACH (member, group->members) {
        if (member->op == OP_WRITE && last_reads[member->with.position] > latest)
            latest = last_reads[member->with.position];
        EACH (read, f->of[member->id].reads) {
            const Group *source = f->of[read->id].group;
            if (source && source != group && source->position > latest)
                latest = source->position;
        }
    }
    return latest;
}

static void note_reads(const Fusion *f, const Group *group, int *last_reads) {
    EACH (member, group->members)
        EACH (read, f->of[member->id].reads)
            if (read->op == OP_INPUT && last_reads[read->with.position] < group->position)
                last_reads[read->with.position] = group->position;
}

Batches batch_kernels(const Fusion *f) {
    Program *p = f->p;
    Batches batches = {0};
    Table open = {0}; /* by source */
    int *last_reads = NEW_ARRAY(p->arena, int, p->inputs.count);
    memset(last_reads, -1, p->inputs.count * sizeof *last_reads);
    Kernel **kernels = NEW_ARRAY(p->arena, Kernel *, f->groups.count);
    EACH (group, f->groups)
        kernels[group_at] = group_is_kernel(group) ? emit_kernel(f, group) : NULL;
    share_sources(p, kernels, f->groups.count);
    EACH (group, f->groups) {
        Kernel *kernel = kernels[group_at];
        group->kernel_name = kernel ? kernel->name : NULL;
        const char *source = kernel ? kernel_source(p->arena, kernel, 0) : "";
        Batch **slot = (Batch **)table_slot(p->arena, &open, source, strlen(source));
        if (!kernel || !*slot || (*slot)->position <= find_latest(f, group, last_reads) ||
            (*slot)->kernels.count >= most_parts(kernel) || !may_move_ahead(f, group) ||
            !job_applies(p->job, PASS_BATCH, kernel->call)) {
            *slot = NEW(p->arena, Batch);
            (*slot)->position = (int)batches.count;
            PUSH(p->arena, batches, *slot);
        }
        group->position = (*slot)->position;
        PUSH(p->arena, (*slot)->groups, group);
        if (kernel)
            PUSH(p->arena, (*slot)->kernels, kernel);
        note_reads(f, group, last_reads);
    }
    return batches;
}
