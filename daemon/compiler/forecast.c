/* A call that is yet to be lowered is taken to need as little as any earlier call of its op. */
#include "daemon/compiler/forecast.h"

#include <string.h>

#include "daemon/compiler/fuse/fusion.h"

/* The least that all the stages together took for each node, in long chains of a dozen ops. */
enum { NODE_BYTES = 2560, LOOP_BYTES = 12288, WITH_GRADIENT_PERCENT = 250 };
enum { FIRST_FORECAST = 1024 }; /* calls; the next is at twice as many */

static size_t bytes_for(const Ir *ir, const Node *node) {
    OpClass class = ir_class(node);
    if (class == CLASS_VIEW || class == CLASS_SOURCE || class == CLASS_MARK)
        return 0;
    return class == CLASS_LOOP && needs_rows(ir, node) ? LOOP_BYTES : NODE_BYTES;
}

static size_t *bytes_by_call(Arena *arena, const Ir *ir) {
    size_t *bytes = NEW_ARRAY(arena, size_t, (size_t)ir->call + 1);
    bool *has_gradient = NEW_ARRAY(arena, bool, ir->nodes.count);
    EACH (node, ir->nodes) {
        bool *has = &has_gradient[node->id];
        *has = node->op == OP_INPUT && ir->session->graph->inputs[node->with.position]->role ==
                                           GCD__INPUT__ROLE__REQUIRES_GRAD;
        for (int i = 0; node->op != OP_DETACH && i < node->count; i++)
            *has |= has_gradient[node->operands[i]->id] && dtype_is_float(node->dtype);
        bytes[node->call] += bytes_for(ir, node) * (*has ? WITH_GRADIENT_PERCENT : 100) / 100;
    }
    return bytes;
}

void forecast_memory(const Ir *ir) {
    const Graph *graph = ir->session->graph;
    size_t done = (size_t)ir->call + 1, total = 0, limit = arena_limit(ir->arena);
    if (done < FIRST_FORECAST || ((done & (done - 1)) && done < graph->n_calls))
        return;
    size_t *bytes = bytes_by_call(ir->arena, ir);
    Table cheapest = {0};
    for (size_t i = 0; i < graph->n_calls; i++) {
        const char *op = graph->calls[i]->op;
        size_t **least = (size_t **)table_slot(ir->arena, &cheapest, op, strlen(op));
        if (i < done && (!*least || bytes[i] < **least))
            *least = &bytes[i];
        total += i < done ? bytes[i] : *least ? **least : 0;
    }
    if (total > limit)
        arena_fail(ir->arena, ERROR_MEMORY,
                   "the graph is too large: its %zu calls would need at least %.1f GiB to compile, "
                   "and the limit is %zu GiB. Compile it in parts",
                   graph->n_calls, (double)total / (1 << 30), limit >> 30);
}
