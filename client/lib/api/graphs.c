/* gcd.h's graphs. They are kept in text form, so there is one reader and one set of errors. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/api/api.h"
#include "common/dtype.h"
#include "common/graph/graph.h"

struct gcd_graph {
    Arena arena;
    Text inputs, calls, outputs; /* a parsed graph is all in `calls` */
    bool parsed;
    int values;
    Error error; /* the first mistake */
};

/* One change to a graph, with whichever arguments it takes. */
typedef struct {
    gcd_graph *graph;
    const char *text;
    size_t length;
    va_list *args;
    int number, rank;
    const int64_t *sizes;
} Edit;

static void apply(void (*change)(void *), Edit edit) {
    gcd_graph *graph = edit.graph;
    if (graph && graph->parsed && !graph->error.code)
        error_set(&graph->error, ERROR_INVALID, "a parsed graph cannot be added to");
    if (graph && !graph->error.code)
        arena_try(&graph->arena, change, &edit, &graph->error);
}

static void begin(void *context) {
    gcd_graph *graph = ((Edit *)context)->graph;
    graph->inputs = text_new(&graph->arena);
    graph->calls = text_new(&graph->arena);
    graph->outputs = text_new(&graph->arena);
}

gcd_graph *gcd_graph_new(void) {
    gcd_graph *graph = calloc(1, sizeof *graph);
    apply(begin, (Edit){graph});
    return graph;
}

void gcd_graph_free(gcd_graph *graph) {
    if (graph)
        arena_free(&graph->arena);
    free(graph);
}

static void parse(void *context) {
    const Edit *edit = context;
    gcd_graph *graph = edit->graph;
    graph_parse(&graph->arena, edit->text, edit->length);
    graph->calls.data = arena_copy(&graph->arena, edit->text, edit->length);
    graph->calls.length = edit->length;
    graph->parsed = true;
}

static bool is_sound(const gcd_graph *graph) {
    if (!graph)
        return error_set(api_error(), ERROR_MEMORY, "there is no graph: out of memory");
    if (graph->error.code)
        *api_error() = graph->error;
    return !graph->error.code;
}

gcd_status gcd_graph_parse(const char *text, size_t length, gcd_graph **graph) {
    *graph = gcd_graph_new();
    apply(parse, (Edit){*graph, text, length});
    if (is_sound(*graph))
        return GCD_OK;
    gcd_graph_free(*graph);
    *graph = NULL;
    return api_status(false);
}

static void add_input(void *context) {
    const Edit *edit = context;
    gcd_graph *graph = edit->graph;
    if (!dtype_is_valid(edit->number) || edit->rank < 0 || edit->rank > MAX_RANK)
        arena_fail(&graph->arena, ERROR_INVALID, "value %d: an input has dtype %d and rank %d",
                   graph->values, edit->number, edit->rank);
    text_add(&graph->inputs, "%%%d = input %s[", graph->values,
             dtype_info((DType)edit->number)->name);
    for (int d = 0; d < edit->rank; d++)
        text_add(&graph->inputs, "%s%" PRId64, d ? ", " : "", edit->sizes[d]);
    text_add(&graph->inputs, "]%s\n", edit->text);
}

gcd_value gcd_graph_input(gcd_graph *graph, gcd_dtype dtype, int rank, const int64_t *sizes) {
    apply(add_input, (Edit){graph, "", .number = (int)dtype, .rank = rank, .sizes = sizes});
    return graph ? graph->values++ : -1;
}

gcd_value gcd_graph_parameter(gcd_graph *graph, gcd_dtype dtype, int rank, const int64_t *sizes) {
    apply(add_input,
          (Edit){graph, " requires_grad", .number = (int)dtype, .rank = rank, .sizes = sizes});
    return graph ? graph->values++ : -1;
}

// NOLINTBEGIN(clang-analyzer-valist.Uninitialized): gcd_graph_call() has started the list
static void add_call(void *context) {
    const Edit *edit = context;
    Text *text = &edit->graph->calls;
    text_add(text, "%%%d = ", edit->graph->values);
    for (const char *c = edit->text; *c; c++) {
        if (*c != '%')
            text_add(text, "%c", *c);
        else if (*++c == 'v')
            text_add(text, "%%%d", va_arg(*edit->args, gcd_value));
        else if (*c == 'i')
            text_add(text, "%" PRId64, va_arg(*edit->args, int64_t));
        else if (*c == 'f')
            text_add_real(text, va_arg(*edit->args, double));
        else
            arena_fail(text->arena, ERROR_INVALID,
                       "'%.100s': only %%v, %%i and %%f may follow a %%", edit->text);
    }
    text_put(text, "\n");
}
// NOLINTEND(clang-analyzer-valist.Uninitialized)

gcd_value gcd_graph_call(gcd_graph *graph, const char *format, ...) {
    va_list args;
    va_start(args, format);
    apply(add_call, (Edit){graph, format, .args = &args});
    va_end(args);
    return graph ? graph->values++ : -1;
}

static void add_output(void *context) {
    const Edit *edit = context;
    text_add(&edit->graph->outputs, "output %%%d\n", edit->number);
}

void gcd_graph_output(gcd_graph *graph, gcd_value value) {
    apply(add_output, (Edit){graph, .number = value});
}

char *api_graph_text(const gcd_graph *graph, size_t *length) {
    if (!is_sound(graph))
        return NULL;
    const Text *parts[] = {&graph->inputs, &graph->calls, &graph->outputs};
    char *text = malloc(graph->inputs.length + graph->calls.length + graph->outputs.length + 1);
    if (!text)
        error_set(api_error(), ERROR_MEMORY, "out of memory");
    *length = 0;
    for (size_t i = 0; text && i < COUNT_OF(parts); i++) {
        memcpy(text + *length, parts[i]->data, parts[i]->length);
        *length += parts[i]->length;
    }
    return text;
}
