/* Finds each call's rule, runs it, and holds its results against what the graph states. */
#include "daemon/compiler/lower/lower.h"

#include <string.h>

#include "common/graph/graph.h"
#include "daemon/compiler/forecast.h"
#include "daemon/compiler/lower/op_table.h"

typedef struct {
    Ir *ir;
    OpTable ops;
    Values values;
    Node *seed;
    OpFacts op; /* of the call at hand */
} Lowering;

static CallSite open_site(Lowering *l, const Call *call) {
    bool in_backward = l->ir->open.count && strcmp(call->op, GCD_ATTACH) != 0;
    bool recorded = !call->no_grad && !in_backward && !(l->op.flags & IS_DETACHED);
    CallSite s = {l->ir, call, l->op.rule, &l->values, l->seed, recorded};
    Lineage lineage = {0};
    for (size_t a = 0; s.recorded && a < call->n_args; a++) {
        for (size_t i = 0; i < call->args[a]->n_items; i++) {
            const Item *item = call->args[a]->items[i];
            if (item->kind_case == GCD__ITEM__KIND_VALUE &&
                l->values.at[item->value]->history->lineage)
                PUSH(l->ir->arena, lineage.parents, l->values.at[item->value]->history->lineage);
        }
    }
    s.lineage = lineage.parents.count ? arena_copy(l->ir->arena, &lineage, sizeof lineage) : NULL;
    return s;
}

static Value *make_result(CallSite *s, size_t position, Node *node) {
    Ir *ir = s->ir;
    const Type *type = s->call->n_types ? s->call->types[position] : NULL;
    Layout layout = type ? layout_of_type(ir, type) : layout_row_major(ir, node);
    if (layout.dtype != node->dtype || !dims_equal(&layout.sizes, &node->sizes))
        INVALID(s, "result %zu is stated to be %s%s, and works out as %s%s", position,
                dtype_info(layout.dtype)->name, dims_text(ir->arena, &layout.sizes),
                dtype_info(node->dtype)->name, dims_text(ir->arena, &node->sizes));
    if (type ? !type->storage_case : !(s->rule->flags & IS_VIEW)) {
        bool cut = !s->recorded && ir->gradients.count && dtype_is_float(node->dtype);
        return value_fresh(ir, cut ? ir_detach(ir, node) : node, layout, s->lineage);
    }
    Value *view = value_view(ir, arg_value(s, 0), node, layout);
    if (!view || (type && view->storage != s->values->at[type->shares]->storage))
        INVALID(s, "result %zu is stated to be a view, and is not", position);
    return s->recorded ? view : value_detached(ir, view);
}

static void run_rule(CallSite *s, bool in_place, Values *results) {
    if (s->call->n_args > (size_t)s->rule->arguments)
        INVALID(s, "it takes at most %d arguments, not %zu", s->rule->arguments, s->call->n_args);
    site_check_float8(s);
    Node *first = s->rule->lower(s);
    if (s->call->results > 1 + s->later_results.count)
        UNSUPPORTED(s, "it gives %zu of %u results", 1 + s->later_results.count, s->call->results);
    if (in_place)
        site_write(s, 0, first, s->recorded);
    for (size_t i = 0; i < s->call->results; i++) {
        Node *node = i ? s->later_results.at[i - 1] : first;
        PUSH(s->ir->arena, *results, in_place && !i ? arg_value(s, 0) : make_result(s, i, node));
    }
}

/* Nothing takes effect until the rule has accepted all of the call. */
static void apply_rule(void *context) {
    Lowering *l = context;
    Ir *ir = l->ir;
    CallSite whole = {ir, ir->session->graph->calls[ir->call], .values = &l->values};
    Calls calls = l->op.flags & IS_ON_LISTS ? foreach_calls(&whole) : (Calls){&whole.call, 1};
    Values results = {0};
    EACH (call, calls) {
        CallSite s = open_site(l, call);
        s.writes = whole.writes;
        run_rule(&s, l->op.flags & IS_IN_PLACE, &results);
        whole.writes = s.writes;
    }
    for (size_t i = 0; i < whole.writes.count; i++)
        value_write(ir, whole.writes.at[i]);
    EACH (result, results) {
        if (l->op.flags & IS_UNINITIALIZED)
            result->storage->blank = result->storage->contents;
        PUSH(ir->arena, l->values, result);
    }
}

static void lower_call(Lowering *l, const Call *call) {
    Ir *ir = l->ir;
    l->op = op_table_find(&l->ops, call->op);
    const Rule *rule = l->op.rule;
    Error refusal = {.message = "there is no rule for this op"};
    if (op_is_triton(call->op))
        error_set(&refusal, ERROR_UNSUPPORTED, "it is a Triton kernel, which Python launches");
    ir->origin = rule ? arena_copy(ir->arena, rule->names, strcspn(rule->names, ". ")) : "copy";
    /* What a backward computes from forward's values alone is still its own work. */
    bool attaches = !strcmp(call->op, GCD_ATTACH);
    ir->region = ir->open.count && !attaches ? MAX_CALLS + 1 : call->region;
    if (attaches || !strcmp(call->op, GCD_BACKWARD)) {
        CallSite s = open_site(l, call);
        (attaches ? lower_attach : lower_backward)(&s);
        return;
    }

    if (rule && call->opaque) {
        error_set(&refusal, ERROR_UNSUPPORTED,
                  "the graph leaves it to PyTorch, by op_rules or for a value that no plan holds");
    } else if (rule && !session_applies(ir->session, PASS_LOWER, ir->call)) {
        error_set(&refusal, ERROR_UNSUPPORTED, "its rule is skipped");
    } else if (rule) {
        if (arena_try(ir->arena, apply_rule, l, &refusal))
            return;
        bool client_can_run_it = ir->session->options->hosted && call->n_types == call->results;
        if (!client_can_run_it || refusal.code == ERROR_MEMORY)
            arena_raise(ir->arena, &refusal);
    }
    /* What a refusing rule built stays, as values may have cached some of it. It is dead code. */
    CallSite s = open_site(l, call);
    ir->origin = "copy";
    lower_opaque(&s, arena_format(ir->arena, "%s", refusal.message));
}

static Value *lower_input(Lowering *l, const Input *input) {
    Ir *ir = l->ir;
    int position = (int)ir->inputs.count;
    Import *import = NEW(ir->arena, Import);
    PUSH(ir->arena, ir->inputs, import);
    if (input->kind_case != GCD__INPUT__KIND_TENSOR) {
        import->scalar = ir_size_of(ir, input->scalar);
        return NULL;
    }
    Layout layout = layout_of_type(ir, input->tensor);
    *import = (Import){layout.dtype, layout.sizes, layout.strides};
    Node *node = ir_add(ir, (Node){OP_INPUT, layout.dtype, layout.sizes, .with.position = position,
                                   .strides = layout.strides});
    Lineage *lineage = NULL;
    if (input->role == GCD__INPUT__ROLE__REQUIRES_GRAD) {
        Export gradient = {.base = position,
                           .dtype = node->dtype,
                           node->sizes,
                           dims_dense(&node->sizes, ir_order(node)),
                           layout.offset};
        PUSH(ir->arena, ir->gradients, arena_copy(ir->arena, &gradient, sizeof gradient));
        lineage = NEW(ir->arena, Lineage);
    } else if (input->role == GCD__INPUT__ROLE__SEED) {
        l->seed = node;
    }
    Value *value = value_fresh(ir, node, layout, lineage);
    value->storage->input = node;
    return value;
}

static void lower_calls(void *context) {
    Lowering *l = context;
    const Graph *graph = l->ir->session->graph;
    for (size_t i = 0; i < graph->n_calls; i++) {
        l->ir->call = (int)i;
        lower_call(l, graph->calls[i]);
        forecast_memory(l->ir);
    }
    if (l->ir->open.count)
        arena_fail(l->ir->arena, ERROR_INVALID, "no %s closes the last backward", GCD_ATTACH);
    lower_outputs(l->ir, &l->values);
}

void lower(Ir *ir) {
    const Graph *graph = ir->session->graph;
    Lowering *l = NEW(ir->arena, Lowering);
    l->ir = ir;
    l->ops = op_table_new(ir->arena);
    for (size_t i = 0; i < graph->n_inputs; i++)
        PUSH(ir->arena, l->values, lower_input(l, graph->inputs[i]));
    ir_blame_call(ir, lower_calls, l);
}
