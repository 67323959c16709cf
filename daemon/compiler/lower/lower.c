/* Finds each call's rule, runs it, and holds its results against what the graph states. */
#include "daemon/compiler/lower/lower.h"

#include <string.h>

#include "daemon/compiler/lower/rule.h"

static const Rule *const tables[] = {
    arithmetic_rules, activation_rules, view_rules,   creation_rules, reduction_rules,
    norm_rules,       indexing_rules,   matmul_rules, window_rules,   attention_rules,
};

typedef struct {
    const char *name; /* "aten.add.Tensor" */
    const Rule *rule;
} NamedRule;

typedef LIST(NamedRule) NamedRules;

static NamedRules all_rules(Arena *arena) {
    NamedRules all = {0};
    for (size_t t = 0; t < COUNT_OF(tables); t++) {
        for (const Rule *rule = tables[t]; rule->names; rule++) {
            for (const char *name = rule->names; *name; name += strspn(name, " ")) {
                int length = (int)strcspn(name, " ");
                PUSH(arena, all,
                     ((NamedRule){arena_format(arena, "aten.%.*s", length, name), rule}));
                name += length;
            }
        }
    }
    return all;
}

void lower_list_ops(Text *text) {
    NamedRules all = all_rules(text->arena);
    for (size_t i = 0; i < all.count; i++)
        text_add(text, "%s\n", all.at[i].name);
}

typedef struct {
    Program *p;
    Table rules;
    Values values;
    Site site;
    bool in_place;
} Lowering;

static const Rule **rule_slot(Lowering *l, const char *name) {
    return (const Rule **)table_slot(l->p->arena, &l->rules, name, strlen(name));
}

/* Where the op's own name ends: before the overload's. */
static size_t stem_length(const char *op) {
    const char *stem = strchr(op, '.');
    return stem ? (size_t)(stem - op) + 1 + strcspn(stem + 1, ".") : strlen(op);
}

static const Rule *find_rule(Lowering *l, const char *op) {
    const Rule *rule = *rule_slot(l, op);
    size_t stem = stem_length(op);
    l->in_place = !rule && op[stem - 1] == '_';
    if (!l->in_place)
        return rule;
    rule = *rule_slot(l, arena_format(l->p->arena, "%.*s%s", (int)stem - 1, op, op + stem));
    return rule && !rule->is_view ? rule : NULL;
}

void site_yield(Site *s, Node *result) {
    PUSH(s->p->arena, s->later_results, result);
}

void site_write(Site *s, int position, Node *node) {
    Value *target = arg_value(s, position);
    const Layout *layout = &target->layout;
    if (dtype_info(node->dtype)->kind > dtype_info(layout->dtype)->kind)
        INVALID(s, "a result of %s cannot be written to %s", dtype_info(node->dtype)->name,
                dtype_info(layout->dtype)->name);
    node = ir_expand(s->p, cast(s, node, layout->dtype), layout->sizes);
    PUSH(s->p->arena, s->writes, ((Write){target, node}));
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
    if (type ? !type->storage_case : !s->rule->is_view)
        return value_fresh(p, node, layout);
    Value *view = value_view(p, arg_value(s, 0), node, layout);
    if (!view || (type && view->storage != s->values->at[type->shares]->storage))
        INVALID(s, "result %zu is stated to be a view, and is not", position);
    return view;
}

static void apply_rule(void *context) {
    Lowering *l = context;
    Site *s = &l->site;
    if (s->call->n_args > (size_t)s->rule->arguments)
        INVALID(s, "it takes at most %d arguments, not %zu", s->rule->arguments, s->call->n_args);
    Node *first = s->rule->lower(s);
    if (s->call->results > 1 + s->later_results.count)
        UNSUPPORTED(s, "it gives %zu of %u results", 1 + s->later_results.count, s->call->results);
    if (l->in_place)
        site_write(s, 0, first);

    Values results = {0};
    for (size_t i = 0; i < s->call->results; i++) {
        Node *node = i ? s->later_results.at[i - 1] : first;
        PUSH(s->p->arena, results, l->in_place && !i ? arg_value(s, 0) : make_result(s, i, node));
    }
    for (size_t i = 0; i < s->writes.count; i++)
        value_write(s->p, s->writes.at[i].target, s->writes.at[i].node);
    EACH (result, results)
        PUSH(s->p->arena, l->values, result);
}

static void lower_call(void *context) {
    Lowering *l = context;
    Program *p = l->p;
    const Call *call = p->job->graph->calls[p->call];
    const Rule *rule = find_rule(l, call->op);
    const Site fresh = {p, call, rule, &l->values};
    Error refusal = {.message = "there is no rule for this op"};
    p->origin = rule ? arena_copy(p->arena, rule->names, strcspn(rule->names, ". ")) : "copy";

    if (call->opaque) {
        error_set(&refusal, ERROR_UNSUPPORTED, "the graph leaves it to PyTorch");
    } else if (rule && !job_applies(p->job, PASS_LOWER)) {
        error_set(&refusal, ERROR_UNSUPPORTED, "its rule is skipped");
    } else if (rule) {
        l->site = fresh;
        if (arena_try(p->arena, apply_rule, l, &refusal))
            return;
        bool client_can_run_it = p->job->options->hosted && call->n_types == call->results;
        if (!client_can_run_it || refusal.code == ERROR_MEMORY)
            arena_raise(p->arena, &refusal);
    }
    /* What a refusing rule built stays, since values may have cached some of it. It is dead code.
     */
    l->site = fresh;
    p->origin = "copy";
    lower_opaque(&l->site, arena_format(p->arena, "%s", refusal.message));
}

static Value *lower_input(Program *p, size_t position) {
    const Input *input = p->job->graph->inputs[position];
    if (input->kind_case != GCD__INPUT__KIND_TENSOR)
        return NULL;
    Layout layout = layout_of_type(p, input->tensor);
    Node *node = ir_add(p, (Node){OP_INPUT, layout.dtype, layout.sizes,
                                  .with.position = (int)position, .strides = layout.strides});
    Value *value = value_fresh(p, node, layout);
    value->storage->input = node;
    return value;
}

void lower(Program *p) {
    const Graph *graph = p->job->graph;
    Lowering *l = NEW(p->arena, Lowering);
    l->p = p;
    NamedRules all = all_rules(p->arena);
    for (size_t i = 0; i < all.count; i++)
        *rule_slot(l, all.at[i].name) = all.at[i].rule;

    for (size_t i = 0; i < graph->n_inputs; i++)
        PUSH(p->arena, l->values, lower_input(p, i));
    for (size_t i = 0; i < graph->n_calls; i++) {
        Error error;
        p->call = (int)i;
        if (arena_try(p->arena, lower_call, l, &error))
            continue;
        error_wrap(&error, "node %zu (%s)", i, graph->calls[i]->op);
        error.call = (int)i;
        arena_raise(p->arena, &error);
    }
    lower_outputs(p, &l->values);
}
