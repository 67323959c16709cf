/* A rule also serves its op's in-place twin, and the _foreach_ forms of both. */
#include "daemon/compiler/lower/op_table.h"

#include <string.h>

#include "common/graph/graph.h"

/* What holds of all an op's overloads, whether they have a rule or not. */
static const Rule general_facts[] = {
    {"detach.* zeros_like.* ones_like.* full_like.* rand_like.* randn_like.* randint_like.* "
     "new_zeros.* new_ones.* new_full.*",
     .flags = IS_DETACHED},
    {"empty_like.* new_empty.* new_empty_strided.*", .flags = IS_DETACHED | IS_UNINITIALIZED},
    {"empty.* empty_strided.* empty_permuted.*", .flags = IS_UNINITIALIZED},
    {"_efficient_attention_forward.* _flash_attention_forward.* _cudnn_attention_forward.* "
     "_scaled_dot_product_attention_math.* _scaled_dot_product_fused_attention_overrideable.*",
     .flags = DROPS | HAS_TOKENS},
    {"_scaled_dot_product_cudnn_attention_backward.* "
     "_scaled_dot_product_efficient_attention_backward.*",
     .flags = DROPS},
    {0},
};

static const Rule *const tables[] = {
    arithmetic_rules, activation_rules, view_rules,           creation_rules,    reduction_rules,
    norm_rules,       indexing_rules,   matmul_rules,         convolution_rules, attention_rules,
    pool_rules,       softmax_rules,    loss_rules,           random_rules,      rearrange_rules,
    float8_rules,     grouped_rules,    sort_rules,           upsample_rules,    grid_sample_rules,
    patches_rules,    search_rules,     masked_scatter_rules, general_facts,
};

static const char ATEN[] = "aten.", OWN[] = "gcd.", FOREACH[] = "aten._foreach_";

static const Rule **row(OpTable *t, const char *name) {
    return (const Rule **)table_slot(t->arena, &t->rows, name, strlen(name));
}

OpTable op_table_new(Arena *arena) {
    OpTable t = {arena};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        for (const Rule *rule = tables[i]; rule->names; rule++) {
            for (const char *name = rule->names; *name; name += strspn(name, " ")) {
                int length = (int)strcspn(name, " ");
                PUSH(arena, t.names, arena_format(arena, "%s%.*s", ATEN, length, name));
                *row(&t, t.names.at[t.names.count - 1]) = rule;
                name += length;
            }
        }
    }
    for (const Rule *rule = flex_rules; rule->names; rule++)
        *row(&t, arena_format(arena, "%s%s", OWN, rule->names)) = rule;
    return t;
}

/* Where the op's own name ends: before the overload's. */
static int stem_length(const char *op) {
    const char *stem = strchr(op, '.');
    return (int)(stem ? (size_t)(stem - op) + 1 + strcspn(stem + 1, ".") : strlen(op));
}

static OpFacts find_overload(OpTable *t, const char *op) {
    int stem = stem_length(op);
    const Rule *rule = *row(t, op), *general = *row(t, arena_format(t->arena, "%.*s.*", stem, op));
    unsigned flags = general ? general->flags : 0;
    if (rule && rule->lower)
        return (OpFacts){rule, rule->flags | flags};
    if (op[stem - 1] == '_')
        rule = *row(t, arena_format(t->arena, "%.*s%s", stem - 1, op, op + stem));
    bool is_twin = rule && rule->lower && !(rule->flags & IS_VIEW);
    return is_twin ? (OpFacts){rule, rule->flags | IS_IN_PLACE} : (OpFacts){NULL, flags};
}

/* `op` is the rest of a name such as "aten._foreach_mul_.List". */
static OpFacts find_on_lists(OpTable *t, const char *op) {
    /* These overloads' rules all take numbers and tensors alike. */
    static const char *const overloads[] = {"", ".Tensor", ".Tensor_Scalar", ".Scalar"};
    const char *element = strcmp(op, "norm.Scalar") ? op : "linalg_vector_norm";
    for (size_t i = 0; i < COUNT_OF(overloads); i++) {
        OpFacts facts =
            find_overload(t, arena_format(t->arena, "%s%.*s%s", ATEN, (int)strcspn(element, "."),
                                          element, overloads[i]));
        if (facts.rule)
            return (OpFacts){facts.rule, facts.flags | IS_ON_LISTS};
    }
    return (OpFacts){0};
}

OpFacts op_table_find(OpTable *t, const char *op) {
    bool is_on_lists = !strncmp(op, FOREACH, strlen(FOREACH));
    return is_on_lists ? find_on_lists(t, op + strlen(FOREACH)) : find_overload(t, op);
}

static void print_row(Text *text, const char *op, OpFacts facts, unsigned shown) {
    const char *way = facts.flags & IS_LIBRARY ? "library" : "compile";
    unsigned flags = facts.flags & shown;
    text_add(text, "%s %s", op, facts.rule ? way : "pytorch");
#define X(name, word) text_add(text, "%s", flags &(name) ? " " word : "");
    OP_FLAGS(X)
#undef X
    text_add(text, "\n");
}

/* Once, if a rule serves it and it has no row of its own. */
static void print_derived(OpTable *t, Text *text, const char *op) {
    OpFacts facts = op_table_find(t, op);
    if (!facts.rule || *row(t, op))
        return;
    if (facts.flags & IS_ON_LISTS) /* each overload for one element leads here */
        *row(t, op) = facts.rule;
    print_row(text, op, facts, ~IS_LIBRARY);
}

void op_table_print(Text *text, bool with_flags) {
    Arena *arena = text->arena;
    OpTable t = op_table_new(arena);
    EACH (op, t.names) {
        OpFacts facts = op_table_find(&t, op);
        if (facts.rule || with_flags)
            print_row(text, op, facts, with_flags ? ~IS_LIBRARY : 0);
        if (!with_flags)
            continue;
        const char *name = op + strlen(ATEN);
        int stem = (int)strcspn(name, ".");
        print_derived(&t, text, arena_format(arena, "%s%.*s_%s", ATEN, stem, name, name + stem));
        print_derived(&t, text, arena_format(arena, "%s%.*s.*", FOREACH, stem, name));
        print_derived(&t, text, arena_format(arena, "%s%.*s_.*", FOREACH, stem, name));
    }
    if (with_flags) {
        print_derived(&t, text, "aten._foreach_norm.Scalar");
        text_add(text, "%s compile\n%s compile\n%s pytorch\n", GCD_BACKWARD, GCD_ATTACH,
                 GCD_TRITON);
        for (const Rule *rule = flex_rules; rule->names; rule++)
            text_add(text, "%s%s compile\n", OWN, rule->names);
    }
}
