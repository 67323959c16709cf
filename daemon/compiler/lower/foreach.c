/* The _foreach_ ops, which apply one op to each element of their lists. */
#include "daemon/compiler/lower/rule.h"

static size_t count_elements(const CallSite *s) {
    size_t count = 0;
    for (size_t a = 0; a < s->call->n_args; a++) {
        const Arg *arg = s->call->args[a];
        if (arg->is_list && count && arg->n_items != count)
            INVALID(s, "its lists differ in length");
        if (arg_is_tensor(s, (int)a) && arg_value(s, (int)a)->layout.sizes.rank)
            UNSUPPORTED(s, "argument %zu is a tensor of numbers", a);
        count = arg->is_list ? arg->n_items : count;
    }
    if (!count || s->call->results > count)
        INVALID(s, "it needs a list, with an element for each result");
    return count;
}

Calls foreach_calls(const CallSite *s) {
    Arena *arena = s->ir->arena;
    const Call *whole = s->call;
    Calls calls = {0};
    for (size_t i = 0, count = count_elements(s); i < count; i++) {
        Call *call = arena_copy(arena, whole, sizeof *whole);
        call->results = i < whole->results;
        call->n_types = i < whole->n_types;
        call->types = call->n_types ? &whole->types[i] : NULL;
        call->args = NEW_ARRAY(arena, Arg *, whole->n_args);
        for (size_t a = 0; a < whole->n_args; a++) {
            Arg *arg = call->args[a] = arena_copy(arena, whole->args[a], sizeof *arg);
            arg->items += arg->is_list ? i : 0;
            arg->n_items = 1;
            arg->is_list = false;
        }
        PUSH(arena, calls, call);
    }
    return calls;
}
