#include "daemon/compiler/compiler.h"

#include <string.h>

#include "common/graph.h"
#include "common/plan.h"
#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/lower/lower.h"
#include "daemon/compiler/passes/passes.h"
#include "daemon/compiler/plan/plan.h"

typedef struct {
    const char *name;
    void (*run)(Program *p);
} Stage;

/* These see the whole graph. */
static const Stage joint_stages[] = {
    {"lower", lower},
    {"fold", fold},
    {"cse", cse},
    {"dead_code", dead_code},
    {"pad_products", pad_products},
    {"place_operands", place_operands},
    {"differentiate", differentiate},
    {"fold", fold},
    {"cse", cse},
    {"dead_code", dead_code},
    {"partition", partition},
    {0},
};

/* These see forward, and then backward. Fusion and the plan follow them. */
static const Stage final_stages[] = {
    {"split_reductions", split_reductions},
    {"place_operands", place_operands},
    {"make_writes", make_writes},
    {"cse", cse},
    {"dead_code", dead_code},
    {"elide_copies", elide_copies},
    {0},
};

static bool heading(Text *dump, const Program *p, const char *stage) {
    if (dump)
        text_add(dump, "%s== %s%s\n", dump->length ? "\n" : "",
                 p && p->is_backward ? "backward " : "", stage);
    return dump;
}

static void verify(void *p) {
    ir_verify(p);
}

static void check_skips(const Job *job) {
    for (size_t i = 0; i < job->options->n_skips; i++) {
        Text known = text_new(job->arena);
        Pass pass = 0;
        for (; pass < PASS_COUNT && strcmp(job_pass_name(pass), job->options->skips[i]->pass) != 0;
             pass++)
            text_add(&known, " %s", job_pass_name(pass));
        if (pass == PASS_COUNT)
            arena_fail(job->arena, ERROR_INVALID, "unknown pass to skip; the passes are:%s",
                       known.data);
    }
}

static void count_passes(const Job *job, Artifact *artifact) {
    for (Pass pass = 0; pass < PASS_COUNT; pass++) {
        Gcd__PassCount *count = MESSAGE(job->arena, pass_count);
        count->name = (char *)job_pass_name(pass);
        count->applications = job->applications[pass];
        ADD(job->arena, artifact, passes, count);
    }
}

static void run_stages(Program *p, const Stage *stages, Text *dump) {
    for (const Stage *stage = stages; stage->name; stage++) {
        Error error;
        stage->run(p);
        if (!arena_try(p->arena, verify, p, &error)) {
            error_wrap(&error, "after %s", stage->name);
            arena_raise(p->arena, &error);
        }
        if (heading(dump, p, stage->name))
            ir_print(dump, p);
    }
}

static Plan *finish(Program *p, Assembly *assembly, Text *dump) {
    run_stages(p, final_stages, dump);
    Fusion *fusion = choose_stored(p);
    fuse(fusion);
    fusion_verify(fusion);
    if (heading(dump, p, "fuse"))
        fusion_print(dump, fusion);
    return plan_program(fusion, assembly);
}

Compilation compile(Arena *arena, const Graph *graph, const Options *options, Text *dump) {
    Error error;
    Job *job = NEW(arena, Job);
    *job = (Job){arena, graph, options, target_named(options->target, &error), {arena}};
    if (!job->target)
        arena_raise(arena, &error);
    check_skips(job);
    if (heading(dump, NULL, "graph"))
        graph_print(dump, graph);

    Program *p = ir_program(job);
    run_stages(p, joint_stages, dump);
    Artifact *artifact = MESSAGE(arena, artifact);
    Assembly assembly = {artifact};
    artifact->forward = finish(p, &assembly, dump);
    artifact->backward = p->backward ? finish(p->backward, &assembly, dump) : NULL;
    count_passes(job, artifact);
    plan_validate(arena, artifact);
    if (heading(dump, NULL, "plan"))
        plan_print(dump, artifact);
    for (size_t i = 0; i < artifact->n_kernels && heading(dump, NULL, "kernel"); i++)
        text_put(dump, assembly.sources.at[i]);
    return (Compilation){artifact, assembly.sources.at};
}

void compiler_list_ops(Text *text) {
    lower_list_ops(text);
}
