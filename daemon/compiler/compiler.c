#include "daemon/compiler/compiler.h"

#include <string.h>

#include "common/plan.h"
#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/lower/lower.h"
#include "daemon/compiler/observer.h"
#include "daemon/compiler/passes/passes.h"

typedef struct {
    const char *name;
    void (*run)(Program *p);
    Subsystem subsystem;
} Stage;

/* These see the whole graph. */
static const Stage joint_stages[] = {
    {"lower", lower, NO_SUBSYSTEM},
    {"fold", fold, SUBSYSTEM_PRE_GRAD},
    {"cse", cse, SUBSYSTEM_PRE_GRAD},
    {"dead_code", dead_code, SUBSYSTEM_PRE_GRAD},
    {"pad_products", pad_products, SUBSYSTEM_PRE_GRAD},
    {"place_operands", place_operands, NO_SUBSYSTEM},
    {"differentiate", differentiate, NO_SUBSYSTEM},
    {"fold", fold, SUBSYSTEM_POST_GRAD},
    {"cse", cse, SUBSYSTEM_POST_GRAD},
    {"dead_code", dead_code, SUBSYSTEM_POST_GRAD},
    {"partition", partition, SUBSYSTEM_POST_GRAD},
    {0},
};

/* These see forward, and then backward. Fusion and the plan follow them. */
static const Stage final_stages[] = {
    {"split_reductions", split_reductions, SUBSYSTEM_POST_GRAD},
    {"place_operands", place_operands, NO_SUBSYSTEM},
    {"make_writes", make_writes, NO_SUBSYSTEM},
    {"cse", cse, SUBSYSTEM_POST_GRAD},
    {"dead_code", dead_code, SUBSYSTEM_POST_GRAD},
    {"elide_copies", elide_copies, SUBSYSTEM_POST_GRAD},
    {0},
};

static void verify(void *p) {
    ir_verify(p);
}

static void check_skip(const Job *job, const Gcd__Skip *skip) {
    Text known = text_new(job->arena);
    for (int tally = 0; tally < TALLIES; tally++) {
        const char *name = job_tally_name(tally);
        if (name && !strcmp(name, skip->pass))
            return;
        text_add(&known, name ? " %s" : "%s", name ? name : "; and the subsystems:");
    }
    arena_fail(job->arena, ERROR_INVALID, "unknown pass to skip; the passes are:%s", known.data);
}

static void count_passes(const Job *job, Artifact *artifact) {
    for (int i = 0; i < TALLIES; i++) {
        const Tally *tally = &job->tallies[i];
        Gcd__PassCount *count = MESSAGE(job->arena, pass_count);
        if (!(count->name = (char *)job_tally_name(i)))
            continue;
        count->applications = tally->applications;
        count->skipped_pass = (char *)(tally->skipped_pass ? tally->skipped_pass : "");
        count->skipped_call = (uint32_t)tally->skipped_call;
        ADD(job->arena, artifact, passes, count);
    }
}

static void run_stages(Program *p, const Stage *stages, Observer *observer) {
    for (const Stage *stage = stages; stage->name; stage++) {
        Error error;
        p->job->subsystem = stage->subsystem;
        stage->run(p);
        if (!arena_try(p->arena, verify, p, &error)) {
            error_wrap(&error, "after %s", stage->name);
            arena_raise(p->arena, &error);
        }
        observe_stage(observer, p, stage->name);
    }
}

static Plan *finish(Program *p, Assembly *assembly, Observer *observer) {
    run_stages(p, final_stages, observer);
    p->job->subsystem = SUBSYSTEM_FUSION;
    Fusion *fusion = choose_stored(p);
    fuse(fusion);
    fusion_verify(fusion);
    observe_fusion(observer, fusion);
    Plan *plan = plan_program(fusion, assembly);
    observe_work(observer, fusion);
    return plan;
}

static Compilation run(Arena *arena, const Graph *graph, const Options *options,
                       Observer *observer) {
    Error error;
    Job *job = NEW(arena, Job);
    *job = (Job){arena, graph, options, target_named(options->target, &error), {arena}};
    if (!job->target)
        arena_raise(arena, &error);
    for (size_t i = 0; i < options->n_skips; i++)
        check_skip(job, options->skips[i]);
    observe_graph(observer, graph);

    Program *p = ir_program(job);
    run_stages(p, joint_stages, observer);
    Artifact *artifact = MESSAGE(arena, artifact);
    Assembly assembly = {artifact};
    artifact->forward = finish(p, &assembly, observer);
    artifact->backward = p->backward ? finish(p->backward, &assembly, observer) : NULL;
    count_passes(job, artifact);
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

void compiler_list_ops(Text *text) {
    lower_list_ops(text);
}
