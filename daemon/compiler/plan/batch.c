/* Kernels with one source that do not depend on each other become parts of one launch: an
 * optimizer's work on each parameter, say. A kernel moves ahead to join an earlier one, so it does
 * that only if it holds next to no memory for longer. */
#include <string.h>

#include "daemon/compiler/plan/plan.h"
#include "daemon/compiler/schedule/choose.h"

enum { MAX_HELD_BYTES = 64 << 10 };

static size_t most_parts(const Kernel *kernel) {
    if (kernel->shared_bytes)
        return 1;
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
            held += (double)expr_hint(ir_numel(f->ir, member)) * dtype_info(member->dtype)->bytes;
    }
    return held <= MAX_HELD_BYTES && !group->has_donor;
}

Batches batch_kernels(const Fusion *f) {
    Ir *ir = f->ir;
    Batches batches = {0};
    Table open = {0}; /* by source */
    int *last_accesses = fusion_new_accesses(f);
    Kernel **kernels = NEW_ARRAY(ir->arena, Kernel *, f->groups.count);
    EACH (group, f->groups)
        kernels[group_at] = group_is_kernel(group) ? schedule_kernel(group) : NULL;
    share_sources(ir, kernels, f->groups.count);
    EACH (group, f->groups) {
        Kernel *kernel = kernels[group_at];
        group->kernel_name = kernel ? kernel->name : NULL;
        const char *source = kernel ? kernel_source(ir->arena, kernel, 0) : "";
        Batch **slot = (Batch **)table_slot(ir->arena, &open, source, strlen(source));
        if (!kernel || !*slot || !fusion_may_run_at(f, group, (*slot)->position, last_accesses) ||
            (*slot)->kernels.count >= most_parts(kernel) || !may_move_ahead(f, group) ||
            !session_applies(ir->session, PASS_BATCH, kernel->call)) {
            *slot = NEW(ir->arena, Batch);
            (*slot)->position = (int)batches.count;
            PUSH(ir->arena, batches, *slot);
        }
        group->position = (*slot)->position;
        PUSH(ir->arena, (*slot)->groups, group);
        if (kernel)
            PUSH(ir->arena, (*slot)->kernels, kernel);
        EACH (member, group->members)
            fusion_note_accesses(f, member, last_accesses);
    }
    return batches;
}
