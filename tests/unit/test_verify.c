/* The verifiers catch what a faulty pass would do. */
#include "tests/unit/unit.h"

#include <string.h>

#include "common/graph/graph.h"
#include "common/plan/plan.h"
#include "daemon/compiler/compiler.h"
#include "daemon/compiler/fuse/fuse.h"
#include "daemon/compiler/lower/lower.h"
#include "daemon/compiler/schedule/choose.h"

static const char source[] = "%x = input f32[4, 16]\n"
                             "%a = aten.exp(%x)\n"
                             "%b = aten.t(%a)\n"
                             "%c = aten.mm(%a, %b)\n"
                             "output %c\n";

static Session *new_session(Arena *arena) {
    Options *options = MESSAGE(arena, options);
    options->target = "emu";
    return session_new(arena, graph_parse(arena, source, strlen(source)).graph, options);
}

static Ir *lowered(Arena *arena) {
    Ir *ir = ir_new(new_session(arena));
    lower(ir);
    ir_verify(ir);
    return ir;
}

static void change_a_dtype(void *arena) {
    Ir *ir = lowered(arena);
    ir->nodes.at[1]->dtype = F64;
    ir_verify(ir);
}

static void use_a_later_node(void *arena) {
    Ir *ir = lowered(arena);
    ir->nodes.at[1]->operands[0] = ir->nodes.at[2];
    ir_verify(ir);
}

static void reorder_groups(void *arena) {
    Fusion *f = choose_stored(lowered(arena));
    fuse(f, schedule_adopt);
    fusion_verify(f);
    f->groups.at[0]->position = 9;
    fusion_verify(f);
}

static void drop_an_allocation(void *arena) {
    Session *session = new_session(arena);
    Artifact *artifact = compile(arena, session->graph, session->options).artifact;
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
