/* The cache key hashes this text, so every field of a graph must show in it. */
#include <inttypes.h>

#include "common/dtype.h"
#include "common/graph/graph.h"

static void print_item(Text *text, const Graph *graph, const Item *item) {
    switch (item->kind_case) {
    case GCD__ITEM__KIND_VALUE: text_add(text, "%%%u", item->value); break;
    case GCD__ITEM__KIND_INTEGER: text_add(text, "%" PRId64, item->integer); break;
    case GCD__ITEM__KIND_REAL: text_add_real(text, item->real); break;
    case GCD__ITEM__KIND_BOOLEAN: text_put(text, item->boolean ? "true" : "false"); break;
    case GCD__ITEM__KIND_WORD: text_add(text, "\"%s\"", item->word); break;
    case GCD__ITEM__KIND_DTYPE: text_put(text, dtype_info((DType)item->dtype)->name); break;
    case GCD__ITEM__KIND_SIZE: {
        /* Brackets tell a constant size from an integer: an opaque step is handed only the first.
         */
        bool constant = size_is_constant(item->size) || !graph->exprs[size_entry(item->size)]->op;
        text_put(text, constant ? "(" : "");
        size_print(text, graph->exprs, item->size);
        text_put(text, constant ? ")" : "");
        break;
    }
    case GCD__ITEM__KIND_REAL_BITS:
        text_put(text, "real(");
        size_print(text, graph->exprs, item->real_bits);
        text_put(text, ")");
        break;
    default: text_put(text, "none");
    }
}

static void print_items(Text *text, const Graph *graph, Item *const *items, size_t count) {
    for (size_t i = 0; i < count; i++) {
        text_separate(text, i);
        print_item(text, graph, items[i]);
    }
}

static void print_call(Text *text, const Graph *graph, const Call *call, size_t first_value) {
    for (size_t i = 0; i < call->results; i++) {
        text_separate(text, i);
        text_add(text, "%%%zu", first_value + i);
    }
    text_add(text, "%s%s", call->results ? " = " : "", call->no_grad ? "no_grad " : "");
    if (call->region)
        text_add(text, "recompute %u %s", call->region, call->kept ? "keep " : "");
    text_add(text, "%s%s(", call->opaque ? "opaque " : "", call->op);
    for (size_t a = 0; a < call->n_args; a++) {
        const Arg *arg = call->args[a];
        text_separate(text, a);
        text_put(text, arg->is_list ? "[" : "");
        print_items(text, graph, arg->items, arg->n_items);
        text_put(text, arg->is_list ? "]" : "");
    }
    text_put(text, ")");
    for (size_t i = 0; i < call->n_writes; i++)
        text_add(text, "%s%%%u", i ? ", " : " writes ", call->writes[i]);
    for (size_t i = 0; i < call->n_types; i++) {
        text_put(text, i ? ", " : " : ");
        size_print_type(text, graph->exprs, call->types[i]);
        if (call->types[i]->storage_case)
            text_add(text, " in %%%u", call->types[i]->shares);
    }
    text_put(text, "\n");
}

void graph_print(Text *text, const Graph *graph) {
#define X(verb, name, field) text_put(text, graph->field ? verb " " name "\n" : "");
    GRAPH_FLAGS(X)
#undef X
    if (graph->default_float && (DType)graph->default_float != F32)
        text_add(text, "default %s\n", dtype_info((DType)graph->default_float)->name);
    if (graph->thrift)
        text_add(text, "save %u percent\n", 100 - graph->thrift);
    for (size_t i = 0; i < graph->n_symbols; i++) {
        const Symbol *symbol = graph->symbols[i];
        text_add(text, "symbol s%zu from %" PRId64, i, symbol->min);
        if (symbol->max != INT64_MAX)
            text_add(text, " to %" PRId64, symbol->max);
        text_put(text, "\n");
    }
    for (size_t i = 0; i < graph->n_inputs; i++) {
        const Input *input = graph->inputs[i];
        text_add(text, "%%%zu = input ", i);
        if (input->kind_case == GCD__INPUT__KIND_TENSOR)
            size_print_type(text, graph->exprs, input->tensor);
        else
            size_print(text, graph->exprs, input->scalar);
        text_put(text, input->role == GCD__INPUT__ROLE__REQUIRES_GRAD ? " requires_grad\n"
                       : input->role == GCD__INPUT__ROLE__SEED        ? " seed\n"
                                                                      : "\n");
    }
    size_t values = graph->n_inputs;
    for (size_t i = 0; i < graph->n_calls; i++) {
        print_call(text, graph, graph->calls[i], values);
        values += graph->calls[i]->results;
    }
    text_put(text, graph->n_outputs ? "output " : "output");
    print_items(text, graph, graph->outputs, graph->n_outputs);
    text_put(text, "\n");
}
