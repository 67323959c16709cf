/* The verifiers catch what a faulty pass would do. */
#include "tests/unit/unit.h"

#include <string.h>

#include "common/graph.h"
#include "common/plan.h"
#include "daemon/compiler/compiler.h"
#include "daemon/compiler/fuse/fuse.h"
#include "daemon/compiler/lower/lower.h"

static const char source[] = "%x = input f32[4, 16]\n"
                             "%a = aten.exp(%x)\n"
                             "%b = aten.t(%a)\n"
                             "%c = aten.mm(%a, %b)\n"
                             "output %c\n";

static Job *new_job(Arena *arena) {
    Error error;
    Options *options = MESSAGE(arena, options);
    options->target = "emu";
    Job job = {arena,
               graph_parse(arena, source, strlen(source)).graph,
               options,
               target_named("emu", &error),
               {arena}};
    return arena_copy(arena, &job, sizeof job);
}

static Program *lowered(Arena *arena) {
    Program *p = ir_program(new_job(arena));
    lower(p);
    ir_verify(p);
    return p;
}

static void change_a_dtype(void *arena) {
    Program *p = lowered(arena);
    p->nodes.at[1]->dtype = F64;
    ir_verify(p);
}

static void use_a_later_node(void *arena) {
    Program *p = lowered(arena);
    p->nodes.at[1]->operands[0] = p->nodes.at[2];
    ir_verify(p);
}

static void reorder_groups(void *arena) {
    Fusion *f = choose_stored(lowered(arena));
    fuse(f);
    fusion_verify(f);
    f->groups.at[0]->position = 9;
    fusion_verify(f);
}

static void drop_an_allocation(void *arena) {
    Job *job = new_job(arena);
    Artifact *artifact = compile(arena, job->graph, job->options).artifact;
    artifact->forward->steps++;
    artifact->forward->n_steps--;
    plan_validate(arena, artifact);
}

static void faults_are_named(void **state) {
    (void)state;
    assert_non_null(strstr(in_arena(change_a_dtype), "its dtype is wrong"));
    assert_non_null(strstr(in_arena(use_a_later_node), "an operand does not come before it"));
    assert_non_null(strstr(in_arena(reorder_groups), "which is not in memory by then"));
    assert_non_null(strstr(in_arena(drop_an_allocation), "a buffer is used while it is dead"));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(faults_are_named)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
