#include "daemon/compiler/observer.h"

#include <stdlib.h>

#include "common/graph/graph.h"
#include "common/log.h"
#include "common/plan/plan.h"

typedef Gcd__Inspection__Work Work;

static const char *name_in(const Ir *ir, const char *name) {
    return ir->is_backward ? arena_format(ir->arena, "backward %s", name) : name;
}

/* Opens a section of the dump, if there is one. */
static Text *section(const Observer *o, const char *name) {
    if (o->dump)
        text_add(o->dump, "%s== %s\n", o->dump->length ? "\n" : "", name);
    return o->dump;
}

static void end_stage(Observer *o, const char *name) {
    Gcd__Inspection__Stage *stage = MESSAGE(o->arena, inspection__stage);
    double now = log_clock();
    stage->name = (char *)name;
    stage->seconds = now - o->since;
    o->since = now;
    ADD(o->arena, o->inspection, stages, stage);
}

void observe_graph(Observer *o, const Graph *graph) {
    if (o && section(o, "graph"))
        graph_print(o->dump, graph);
    if (o)
        o->since = log_clock();
}

void observe_stage(Observer *o, const Ir *ir, const char *stage) {
    if (o)
        end_stage(o, name_in(ir, stage));
    if (o && section(o, name_in(ir, stage)))
        ir_print(o->dump, ir);
}

void observe_fusion(Observer *o, const Fusion *f) {
    if (o)
        end_stage(o, name_in(f->ir, "fuse"));
    if (o && section(o, name_in(f->ir, "fuse")))
        fusion_print(o->dump, f);
}

/* NULL for a group that does nothing. */
static const char *name_of(const Fusion *f, const Group *group) {
    const Node *node = group->members.at[0];
    Arena *arena = f->ir->arena;
    switch (node->op) {
    case OP_MATMUL: return group->tiling ? group->kernel_name : "cuBLASLt";
    case OP_CONVOLVE: return "cuDNN";
    case OP_OPAQUE: return arena_format(arena, "PyTorch's %s", node->with.opaque->op);
    case OP_LIBRARY:
        return arena_format(arena, "%s%s", plan_library_name(node->with.library->op),
                            node->with.library->backward ? "_backward" : "");
    default: return group->kernel_name;
    }
}

static int by_value(const void *a, const void *b) {
    uint32_t x = *(const uint32_t *)a, y = *(const uint32_t *)b;
    return (x > y) - (x < y);
}

/* The calls behind a group's members, and behind what it computes without storing. `visitors` has,
 * by node id, the last group that came to it. */
static void find_calls(const Fusion *f, const Group *group, const Group **visitors, Work *work) {
    Arena *arena = f->ir->arena;
    Nodes nodes = {0};
    EACH (member, group->members)
        PUSH(arena, nodes, member);
    EACH (node, nodes) {
        if (ir_class(node) != CLASS_VIEW || f->of[node->id].stored)
            ADD(arena, work, calls, (uint32_t)node->call);
        for (int i = 0; i < node->count; i++) {
            Node *operand = node->operands[i];
            if (!f->of[operand->id].stored && visitors[operand->id] != group)
                PUSH(arena, nodes, operand);
            visitors[operand->id] = group;
        }
    }
    qsort(work->calls, work->n_calls, sizeof *work->calls, by_value);
    size_t distinct = 0;
    for (size_t i = 0; i < work->n_calls; i++)
        if (!distinct || work->calls[distinct - 1] != work->calls[i])
            work->calls[distinct++] = work->calls[i];
    work->n_calls = distinct;
}

/* In Graphviz's language: a box for each group, and an arrow for each value that goes through
 * memory. Names are words, so nothing needs escaping. */
static void draw(Text *text, const Fusion *f) {
    text_put(text, "digraph fusion {\n  node [shape=box, fontname=monospace]\n");
    EACH (group, f->groups) {
        const char *name = name_of(f, group);
        text_add(text, "  subgraph cluster_%zu {\n    label=\"%s\"; style=filled; color=%s\n",
                 group_at, name ? name : "", group_is_kernel(group) ? "lightblue" : "lightgrey");
        EACH (member, group->members)
            text_add(text, "    n%d [label=\"%%%d %s\\ncall %d: %s\"]\n", member->id, member->id,
                     op_info(member->op)->name, member->call, member->origin);
        text_put(text, "  }\n");
    }
    EACH (node, f->ir->nodes) {
        if (node->op == OP_INPUT)
            text_add(text, "  n%d [label=\"input %d\", shape=ellipse]\n", node->id,
                     node->with.position);
        for (size_t i = 0; f->of[node->id].stored && i < f->of[node->id].reads.count; i++) {
            const Node *read = f->of[node->id].reads.at[i];
            bool is_result = ir_class(read) == CLASS_MEMORY && read->count;
            if (ir_class(node) != CLASS_MEMORY)
                text_add(text, "  n%d -> n%d\n", (is_result ? read->operands[0] : read)->id,
                         node->id);
        }
    }
    text_put(text, "}\n");
}

void observe_work(Observer *o, const Fusion *f) {
    if (!o)
        return;
    end_stage(o, name_in(f->ir, "emit"));
    const Group **visitors = NEW_ARRAY(o->arena, const Group *, f->ir->nodes.count);
    EACH (group, f->groups) {
        Work *work = MESSAGE(o->arena, inspection__work);
        if (!(work->name = (char *)name_of(f, group)))
            continue;
        work->backward = f->ir->is_backward;
        work->apart = (char *)(group->apart ? group->apart : "");
        find_calls(f, group, visitors, work);
        ADD(o->arena, o->inspection, work, work);
    }
    if (section(o, name_in(f->ir, "picture")))
        draw(o->dump, f);
    o->since = log_clock();
}

void observe_artifact(Observer *o, const Assembly *assembly) {
    if (o && section(o, "plan"))
        plan_print(o->dump, assembly->artifact);
    for (size_t i = 0; o && i < assembly->sources.count && section(o, "kernel"); i++)
        text_put(o->dump, assembly->sources.at[i]);
}
