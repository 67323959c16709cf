#include "daemon/compiler/compiler.h"

#include <string.h>

#include "common/plan/plan.h"
#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/gemm/gemm.h"
#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/lower/lower.h"
#include "daemon/compiler/lower/op_table.h"
#include "daemon/compiler/observer.h"
#include "daemon/compiler/passes/passes.h"
#include "daemon/compiler/schedule/choose.h"

typedef struct {
    const char *name;
    void (*run)(Ir *ir);
    Subsystem subsystem;
    bool unrehearsed; /* see rehearse() */
} Stage;

static void split_off_backward(Ir *ir);

/* These see the whole graph. */
static const Stage joint_stages[] = {
    {"lower", lower, NO_SUBSYSTEM},
    {"fold", fold, SUBSYSTEM_PRE_GRAD},
    {"cse", cse, SUBSYSTEM_PRE_GRAD},
    {"lean_attention", lean_attention, SUBSYSTEM_PRE_GRAD},
    {"dead_code", dead_code, SUBSYSTEM_PRE_GRAD},
    {"flash_attention", flash_attention, SUBSYSTEM_PRE_GRAD},
    {"scale_products", scale_products, SUBSYSTEM_PRE_GRAD},
    {"pad_products", pad_products, SUBSYSTEM_PRE_GRAD},
    {"dead_code", dead_code, SUBSYSTEM_PRE_GRAD},
    {"chunk_loss", chunk_loss, SUBSYSTEM_PRE_GRAD},
    {"dead_code", dead_code, SUBSYSTEM_PRE_GRAD},
    {"place_operands", place_operands, NO_SUBSYSTEM},
    {"differentiate", differentiate, NO_SUBSYSTEM},
    {"fold", fold, SUBSYSTEM_POST_GRAD},
    {"cse", cse, SUBSYSTEM_POST_GRAD},
    {"dead_code", dead_code, SUBSYSTEM_POST_GRAD},
    {"sum_products", sum_products, SUBSYSTEM_POST_GRAD},
    {"dead_code", dead_code, SUBSYSTEM_POST_GRAD},
    {"partition", split_off_backward, SUBSYSTEM_POST_GRAD},
    {0},
};

/* These see forward, and then backward. Fusion and the plan follow them. */
static const Stage final_stages[] = {
    {"few_queries", few_queries, SUBSYSTEM_POST_GRAD, .unrehearsed = true},
    {"thin_products", thin_products, SUBSYSTEM_POST_GRAD, .unrehearsed = true},
    {"split_reductions", split_reductions, SUBSYSTEM_POST_GRAD, .unrehearsed = true},
    {"place_operands", place_operands, NO_SUBSYSTEM},
    {"in_place", write_in_place, SUBSYSTEM_POST_GRAD, .unrehearsed = true},
    {"make_writes", make_writes, NO_SUBSYSTEM},
    {"cse", cse, SUBSYSTEM_POST_GRAD, .unrehearsed = true},
    {"dead_code", dead_code, SUBSYSTEM_POST_GRAD},
    {"lend_buffers", lend_buffers, SUBSYSTEM_POST_GRAD, .unrehearsed = true},
    {"elide_copies", elide_copies, SUBSYSTEM_POST_GRAD},
    {"place_attention", flash_place_operands, NO_SUBSYSTEM},
    {"place_terms", gemm_place_operands, NO_SUBSYSTEM},
    {0},
};

static Fusion *make_groups(Ir *ir) {
    ir->session->subsystem = SUBSYSTEM_FUSION;
    Fusion *fusion = choose_stored(ir);
    fuse(fusion, schedule_adopt);
    join_products(fusion);
    return fusion;
}

/* The partition asks of each node whether forward will store it. So a rehearsal leaves out the
 * stages that put other nodes in the place of stored ones. */
static Fusion *rehearse(Ir *copy) {
    for (const Stage *stage = final_stages; stage->name; stage++)
        if (!stage->unrehearsed)
            stage->run(copy);
    return make_groups(copy);
}

static void split_off_backward(Ir *ir) {
    partition(ir, rehearse);
}

static void verify(void *ir) {
    ir_verify(ir);
}

static void count_passes(const Session *session, Artifact *artifact) {
    for (int i = 0; i < TALLIES; i++) {
        const Tally *tally = &session->tallies[i];
        Gcd__PassCount *count = MESSAGE(session->arena, pass_count);
        if (!(count->name = (char *)session_tally_name(i)))
            continue;
        count->applications = tally->applications;
        count->skipped_pass = (char *)(tally->skipped_pass ? tally->skipped_pass : "");
        count->skipped_call = (uint32_t)tally->skipped_call;
        ADD(session->arena, artifact, passes, count);
    }
}

static void run_stages(Ir *ir, const Stage *stages, Observer *observer) {
    for (const Stage *stage = stages; stage->name; stage++) {
        Error error;
        ir->session->subsystem = stage->subsystem;
        stage->run(ir);
        if (!arena_try(ir->arena, verify, ir, &error)) {
            error_wrap(&error, "after %s", stage->name);
            arena_raise(ir->arena, &error);
        }
        observe_stage(observer, ir, stage->name);
    }
}

static Plan *finish(Ir *ir, Assembly *assembly, Observer *observer) {
    run_stages(ir, final_stages, observer);
    Fusion *fusion = make_groups(ir);
    choose_products(fusion, assembly);
    choose_shares(fusion, assembly);
    fusion_verify(fusion);
    observe_fusion(observer, fusion);
    Plan *plan = make_plan(fusion, assembly);
    observe_work(observer, fusion);
    return plan;
}

static Compilation run(Arena *arena, const Graph *graph, const Options *options,
                       Observer *observer) {
    Session *session = session_new(arena, graph, options);
    observe_graph(observer, graph);

    Ir *ir = ir_new(session);
    run_stages(ir, joint_stages, observer);
    Artifact *artifact = MESSAGE(arena, artifact);
    Assembly assembly = {artifact};
    artifact->forward = finish(ir, &assembly, observer);
    artifact->backward = ir->backward ? finish(ir->backward, &assembly, observer) : NULL;
    count_passes(session, artifact);
    plan_validate(arena, artifact);
    observe_artifact(observer, &assembly);
    return (Compilation){artifact, assembly.sources.at};
}

Compilation compile(Arena *arena, const Graph *graph, const Options *options) {
    return run(arena, graph, options, NULL);
}

Gcd__Inspection *compiler_inspect(Arena *arena, const Graph *graph, const Options *options,
                                  Text *dump) {
    Observer observer = {arena, MESSAGE(arena, inspection), dump};
    run(arena, graph, options, &observer);
    return observer.inspection;
}

void compiler_list_ops(Text *text, bool with_flags) {
    op_table_print(text, with_flags);
}
