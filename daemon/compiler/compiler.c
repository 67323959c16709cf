#include "daemon/compiler/compiler.h"

#include <string.h>

#include "common/graph.h"
#include "common/plan.h"
#include "daemon/compiler/lower/lower.h"
#include "daemon/compiler/passes/passes.h"
#include "daemon/compiler/plan/plan.h"

static const struct {
    const char *name;
    void (*run)(Program *p);
} stages[] = {
    {"lower", lower},
    {"fold", fold},
    {"split_reductions", split_reductions},
    {"place_operands", place_operands},
    {"cse", cse},
    {"dead_code", dead_code},
    {"elide_copies", elide_copies},
};

static bool heading(Text *dump, const char *stage) {
    if (dump)
        text_add(dump, "%s== %s\n", dump->length ? "\n" : "", stage);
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

Compilation compile(Arena *arena, const Graph *graph, const Options *options, Text *dump) {
    Error error;
    Job *job = NEW(arena, Job);
    *job = (Job){arena, graph, options, target_named(options->target, &error), {arena}};
    if (!job->target)
        arena_raise(arena, &error);
    check_skips(job);
    if (heading(dump, "graph"))
        graph_print(dump, graph);

    Program *p = ir_program(job);
    for (size_t i = 0; i < COUNT_OF(stages); i++) {
        stages[i].run(p);
        if (!arena_try(arena, verify, p, &error)) {
            error_wrap(&error, "after %s", stages[i].name);
            arena_raise(arena, &error);
        }
        if (heading(dump, stages[i].name))
            ir_print(dump, p);
    }

    Fusion *fusion = choose_stored(p);
    fuse(fusion);
    fusion_verify(fusion);
    if (heading(dump, "fuse"))
        fusion_print(dump, fusion);

    Compilation result;
    result.artifact = plan_artifact(fusion, &result.sources);
    count_passes(job, result.artifact);
    plan_validate(arena, result.artifact);
    if (heading(dump, "plan"))
        plan_print(dump, result.artifact);
    for (size_t i = 0; i < result.artifact->n_kernels && heading(dump, "kernel"); i++)
        text_put(dump, result.sources[i]);
    return result;
}

void compiler_list_ops(Text *text) {
    lower_list_ops(text);
}
