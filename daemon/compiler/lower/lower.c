/* Finds each call's rule, runs it, and holds its results against what the graph states. */
#include "daemon/compiler/lower/lower.h"

#include <string.h>

#include "daemon/compiler/lower/rule.h"

static const Rule *const tables[] = {
    arithmetic_rules, activation_rules, view_rules,   creation_rules,    reduction_rules,
    norm_rules,       indexing_rules,   matmul_rules, convolution_rules, attention_rules,
    pool_rules,       softmax_rules,    loss_rules,   random_rules,      rearrange_rules,
};

typedef struct {
    const char *name; /* "aten.add.Tensor" */
    const Rule *rule, *table;
} NamedRule;

typedef LIST(NamedRule) NamedRules;

static NamedRules all_rules(Arena *arena) {
    NamedRules all = {0};
    for (size_t t = 0; t < COUNT_OF(tables); t++) {
        for (const Rule *rule = tables[t]; rule->names; rule++) {
            for (const char *name = rule->names; *name; name += strspn(name, " ")) {
                int length = (int)strcspn(name, " ");
                PUSH(
                    arena, all,
                    ((NamedRule){arena_format(arena, "aten.%.*s", length, name), rule, tables[t]}));
                name += length;
            }
        }
    }
    return all;
}

void lower_list_ops(Text *text) {
    NamedRules all = all_rules(text->arena);
    for (size_t i = 0; i < all.count; i++) {
        const Rule *table = all.at[i].table;
        bool is_library =
            table == matmul_rules || table == convolution_rules || table == attention_rules;
        text_add(text, "%s %s\n", all.at[i].name, is_library ? "library" : "compile");
    }
}

typedef struct {
    Program *p;
    Table rules;
    Values values;
    Node *seed;
    /* Of the call at hand. */
    const Rule *rule;
    bool in_place, on_lists;
} Lowering;

static const Rule **rule_slot(Lowering *l, const char *name) {
    return (const Rule **)table_slot(l->p->arena, &l->rules, name, strlen(name));
}

/* Where the op's own name ends: before the overload's. */
static size_t stem_length(const char *op) {
    const char *stem = strchr(op, '.');
    return stem ? (size_t)(stem - op) + 1 + strcspn(stem + 1, ".") : strlen(op);
}

static const Rule *find_overload(Lowering *l, const char *op) {
    const Rule *rule = *rule_slot(l, op);
    size_t stem = stem_length(op);
    l->in_place = !rule && op[stem - 1] == '_';
    if (!l->in_place)
        return rule;
    rule = *rule_slot(l, arena_format(l->p->arena, "%.*s%s", (int)stem - 1, op, op + stem));
    return rule && !rule->is_view ? rule : NULL;
}

static const Rule *find_rule(Lowering *l, const char *op) {
    /* These overloads' rules all take numbers and tensors alike. */
    static const char *const overloads[] = {"", ".Tensor", ".Tensor_Scalar", ".Scalar"};
    const char *element = foreach_element_op(l->p->arena, op);
    const Rule *rule = element ? NULL : find_overload(l, op);
    l->on_lists = element;
    for (size_t i = 0; element && !rule && i < COUNT_OF(overloads); i++)
        rule = find_overload(l, arena_format(l->p->arena, "%s%s", element, overloads[i]));
    return rule;
}

/* These ops look at no more than their argument's type. */
static bool is_recorded(const Call *call) {
    const char *end = call->op + stem_length(call->op);
    bool is_aten = !strncmp(call->op, "aten.", strlen("aten."));
    return !call->no_grad && strcmp(call->op, "aten.detach") != 0 &&
           strncmp(call->op, "aten.new_", strlen("aten.new_")) != 0 &&
           !(is_aten && !strncmp(end - strlen("_like"), "_like", strlen("_like")));
}

static Site open_site(Lowering *l, const Call *call) {
    Site s = {l->p, call, l->rule, &l->values, l->seed, is_recorded(call)};
    Lineage lineage = {0};
    for (size_t a = 0; s.recorded && a < call->n_args; a++) {
        for (size_t i = 0; i < call->args[a]->n_items; i++) {
            const Item *item = call->args[a]->items[i];
            if (item->kind_case == GCD__ITEM__KIND_VALUE &&
                l->values.at[item->value]->history->lineage)
                PUSH(l->p->arena, lineage.parents, l->values.at[item->value]->history->lineage);
        }
    }
    s.lineage = lineage.parents.count ? arena_copy(l->p->arena, &lineage, sizeof lineage) : NULL;
    return s;
}

void site_yield(Site *s, Node *result) {
    PUSH(s->p->arena, s->later_results, result);
}

static void add_write(Site *s, int position, Node *node, bool recorded) {
    Value *target = arg_value(s, position);
    const Layout *layout = &target->layout;
    if (dtype_info(node->dtype)->kind > dtype_info(layout->dtype)->kind)
        INVALID(s, "a result of %s cannot be written to %s", dtype_info(node->dtype)->name,
                dtype_info(layout->dtype)->name);
    node = ir_expand(s->p, cast(s, node, layout->dtype), layout->sizes);
    PUSH(s->p->arena, s->writes, ((Write){target, node, recorded, s->lineage}));
}

void site_write(Site *s, int position, Node *node) {
    add_write(s, position, node, false);
}

Node *site_slope(const Site *s, Node *y, Node *x, Node *slope, Node *gate) {
    return s->lineage && dtype_is_float(x->dtype)
               ? ir_slope(s->p, ir_detach(s->p, y), x, slope, gate)
               : y;
}

bool site_stated(const Site *s, Layout *layout) {
    if (s->call->n_types)
        *layout = layout_of_type(s->p, s->call->types[0]);
    return s->call->n_types;
}

static Value *make_result(Site *s, size_t position, Node *node) {
    Program *p = s->p;
    const Type *type = s->call->n_types ? s->call->types[position] : NULL;
    Layout layout = type ? layout_of_type(p, type) : layout_row_major(p, node);
    if (layout.dtype != node->dtype || !dims_equal(&layout.sizes, &node->sizes))
        INVALID(s, "result %zu is stated to be %s%s, and works out as %s%s", position,
                dtype_info(layout.dtype)->name, dims_text(p->arena, &layout.sizes),
                dtype_info(node->dtype)->name, dims_text(p->arena, &node->sizes));
    if (type ? !type->storage_case : !s->rule->is_view) {
        bool cut = !s->recorded && p->gradients.count && dtype_is_float(node->dtype);
        return value_fresh(p, cut ? ir_detach(p, node) : node, layout, s->lineage);
    }
    Value *view = value_view(p, arg_value(s, 0), node, layout);
    if (!view || (type && view->storage != s->values->at[type->shares]->storage))
        INVALID(s, "result %zu is stated to be a view, and is not", position);
    return s->recorded ? view : value_detached(p, view);
}

static void run_rule(Site *s, bool in_place, Values *results) {
    if (s->call->n_args > (size_t)s->rule->arguments)
        INVALID(s, "it takes at most %d arguments, not %zu", s->rule->arguments, s->call->n_args);
    Node *first = s->rule->lower(s);
    if (s->call->results > 1 + s->later_results.count)
        UNSUPPORTED(s, "it gives %zu of %u results", 1 + s->later_results.count, s->call->results);
    if (in_place)
        add_write(s, 0, first, s->recorded);
    for (size_t i = 0; i < s->call->results; i++) {
        Node *node = i ? s->later_results.at[i - 1] : first;
        PUSH(s->p->arena, *results, in_place && !i ? arg_value(s, 0) : make_result(s, i, node));
    }
}

/* Nothing takes effect until the rule has accepted all of the call. */
static void apply_rule(void *context) {
    Lowering *l = context;
    Program *p = l->p;
    Site whole = {p, p->job->graph->calls[p->call], .values = &l->values};
    Calls calls = l->on_lists ? foreach_calls(&whole) : (Calls){&whole.call, 1};
    Values results = {0};
    EACH (call, calls) {
        Site s = open_site(l, call);
        s.writes = whole.writes;
        run_rule(&s, l->in_place, &results);
        whole.writes = s.writes;
    }
    for (size_t i = 0; i < whole.writes.count; i++)
        value_write(p, whole.writes.at[i]);
    EACH (result, results)
        PUSH(p->arena, l->values, result);
}

static void lower_call(Lowering *l, const Call *call) {
    Program *p = l->p;
    const Rule *rule = l->rule = find_rule(l, call->op);
    Error refusal = {.message = "there is no rule for this op"};
    p->origin = rule ? arena_copy(p->arena, rule->names, strcspn(rule->names, ". ")) : "copy";
    p->region = call->region;

    if (rule && call->opaque) {
        error_set(&refusal, ERROR_UNSUPPORTED,
                  "the graph leaves it to PyTorch, by op_rules or for a value that no plan holds");
    } else if (rule && !job_applies(p->job, PASS_LOWER, p->call)) {
        error_set(&refusal, ERROR_UNSUPPORTED, "its rule is skipped");
    } else if (rule) {
        if (arena_try(p->arena, apply_rule, l, &refusal))
            return;
        bool client_can_run_it = p->job->options->hosted && call->n_types == call->results;
        if (!client_can_run_it || refusal.code == ERROR_MEMORY)
            arena_raise(p->arena, &refusal);
    }
    /* What a refusing rule built stays, as values may have cached some of it. It is dead code. */
    Site s = open_site(l, call);
    p->origin = "copy";
    lower_opaque(&s, arena_format(p->arena, "%s", refusal.message));
}

static Value *lower_input(Lowering *l, const Input *input) {
    Program *p = l->p;
    int position = (int)p->inputs.count;
    Import *import = NEW(p->arena, Import);
    PUSH(p->arena, p->inputs, import);
    if (input->kind_case != GCD__INPUT__KIND_TENSOR) {
        import->scalar = ir_size_of(p, input->scalar);
        return NULL;
    }
    Layout layout = layout_of_type(p, input->tensor);
    *import = (Import){layout.dtype, layout.sizes, layout.strides};
    Node *node = ir_add(p, (Node){OP_INPUT, layout.dtype, layout.sizes, .with.position = position,
                                  .strides = layout.strides});
    Lineage *lineage = NULL;
    if (input->role == GCD__INPUT__ROLE__REQUIRES_GRAD) {
        Export gradient = {.base = position,
                           .dtype = node->dtype,
                           node->sizes,
                           dims_dense(&node->sizes, ir_order(node)),
                           layout.offset};
        PUSH(p->arena, p->gradients, arena_copy(p->arena, &gradient, sizeof gradient));
        lineage = NEW(p->arena, Lineage);
    } else if (input->role == GCD__INPUT__ROLE__SEED) {
        l->seed = node;
    }
    Value *value = value_fresh(p, node, layout, lineage);
    value->storage->input = node;
    return value;
}

static void lower_calls(void *context) {
    Lowering *l = context;
    const Graph *graph = l->p->job->graph;
    for (size_t i = 0; i < graph->n_calls; i++) {
        l->p->call = (int)i;
        lower_call(l, graph->calls[i]);
    }
    lower_outputs(l->p, &l->values);
}

void lower(Program *p) {
    const Graph *graph = p->job->graph;
    Lowering *l = NEW(p->arena, Lowering);
    l->p = p;
    NamedRules all = all_rules(p->arena);
    for (size_t i = 0; i < all.count; i++)
        *rule_slot(l, all.at[i].name) = all.at[i].rule;
    for (size_t i = 0; i < graph->n_inputs; i++)
        PUSH(p->arena, l->values, lower_input(l, graph->inputs[i]));
    ir_blame_call(p, lower_calls, l);
}
