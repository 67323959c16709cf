/* gcd.h's models, once they are open. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/api/model.h"

const char *gcd_model_input(const gcd_model *model, size_t position) {
    return position < model->manifest.inputs.count ? model->manifest.inputs.at[position] : NULL;
}

const char *gcd_model_output(const gcd_model *model, size_t position) {
    return position < model->manifest.outputs.count ? model->manifest.outputs.at[position] : NULL;
}

bool model_writes_input(const gcd_model *model, size_t position) {
    EACH (graph, model->graphs)
        if (program_plan(graph->program, FORWARD)->inputs[position]->mutated)
            return true;
    return false;
}

gcd_status gcd_model_reset(gcd_model *model) {
    gcd_status status = GCD_OK;
    EACH (weight, model->weights)
        if (weight->initial && !status)
            status = gcd_device_write(model->device, weight->tensor.data, weight->initial,
                                      weight->bytes);
    return status;
}

/* NULL unless the size is a symbol alone. */
static const Symbol *symbol_of(const Graph *graph, Size size) {
    const SizeExpr *e = size_is_constant(size) ? NULL : graph->exprs[size_entry(size)];
    return e && e->op == GCD__SIZE_EXPR__OP__SYMBOL ? graph->symbols[e->a] : NULL;
}

/* Enough to tell the graphs apart. The run checks the rest. */
static bool may_take(const Graph *graph, size_t position, const gcd_tensor *given) {
    const Type *type = graph->inputs[position]->tensor;
    bool may = (int)given->dtype == (int)type->dtype && (size_t)given->rank == type->n_sizes;
    for (size_t d = 0; may && d < type->n_sizes; d++) {
        const Symbol *symbol = symbol_of(graph, type->sizes[d]);
        may = symbol ? symbol->min <= given->sizes[d] && given->sizes[d] <= symbol->max
                     : !size_is_constant(type->sizes[d]) || type->sizes[d] == given->sizes[d];
    }
    return may;
}

static size_t count_taken(const ModelGraph *graph, const gcd_tensor *inputs, size_t count) {
    size_t taken = 0;
    while (taken < count && may_take(graph->program->source.graph, taken, &inputs[taken]))
        taken++;
    return taken;
}

typedef struct {
    Arena arena;
    const gcd_model *model;
    size_t position;
    const gcd_tensor *given;
} Refusal;

static void describe_size(Text *text, const Graph *graph, Size size) {
    const Symbol *symbol = symbol_of(graph, size);
    size_print(text, graph->exprs, size);
    if (symbol)
        text_add(text, " from %" PRId64, symbol->min);
    if (symbol && symbol->max < INT64_MAX)
        text_add(text, " to %" PRId64, symbol->max);
}

static void refuse(void *context) {
    Refusal *r = context;
    Text text = text_new(&r->arena);
    text_add(&text, "input '%s' is %s[", r->model->manifest.inputs.at[r->position],
             dtype_is_valid((int)r->given->dtype) ? dtype_info((DType)r->given->dtype)->name : "?");
    for (int d = 0; d < r->given->rank && d < MAX_RANK; d++)
        text_add(&text, "%s%" PRId64, d ? ", " : "", r->given->sizes[d]);
    EACH (its, r->model->graphs) {
        const Graph *graph = its->program->source.graph;
        const Type *type = graph->inputs[r->position]->tensor;
        text_add(&text, "%s %s[", its_at ? "] or" : "], and the model takes",
                 dtype_info((DType)type->dtype)->name);
        for (size_t d = 0; d < type->n_sizes; d++) {
            text_separate(&text, d);
            describe_size(&text, graph, type->sizes[d]);
        }
    }
    arena_fail(&r->arena, ERROR_INVALID, "%s]%s", text.data,
               r->position ? ", to suit the inputs before it" : "");
}

static const ModelGraph *choose_graph(const gcd_model *model, const gcd_tensor *inputs,
                                      size_t count) {
    size_t most = 0;
    EACH (graph, model->graphs) {
        size_t taken = count_taken(graph, inputs, count);
        if (taken == count)
            return graph;
        most = taken > most ? taken : most;
    }
    Refusal refusal = {{0}, model, most, &inputs[most]};
    arena_try(&refusal.arena, refuse, &refusal, api_error());
    arena_free(&refusal.arena);
    return NULL;
}

gcd_status gcd_model_run(gcd_model *model, const gcd_tensor *inputs, size_t input_count,
                         gcd_tensor *outputs, size_t output_count, void *stream) {
    const Manifest *m = &model->manifest;
    if (input_count != m->inputs.count || output_count != m->outputs.count)
        return api_status(error_set(api_error(), ERROR_INVALID,
                                    "the model has %zu inputs and %zu outputs, not %zu and %zu",
                                    m->inputs.count, m->outputs.count, input_count, output_count));
    const ModelGraph *graph = choose_graph(model, inputs, input_count);
    if (!graph)
        return api_status(false);
    size_t count = input_count + graph->weights.count;
    gcd_tensor *all = malloc((count + 1) * sizeof *all);
    if (!all)
        return api_status(error_set(api_error(), ERROR_MEMORY, "out of memory"));
    for (size_t i = 0; i < count; i++)
        all[i] = i < input_count ? inputs[i] : graph->weights.at[i - input_count]->tensor;
    gcd_status status = gcd_run(graph->program, all, count, outputs, output_count, stream);
    free(all);
    return status;
}
