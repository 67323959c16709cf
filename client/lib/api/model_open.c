/* gcd.h's models: from an exported directory to programs and weights on a device. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/api/model.h"
#include "client/lib/export/safetensors.h"
#include "common/log.h"
#include "common/table.h"

static void require(gcd_model *model, bool done) {
    if (!done)
        arena_raise(&model->folder.arena, api_error());
}

typedef struct {
    Arena *arena;
    ProgramSpec spec;
    Bytes kernels;
    Program *program;
} Loading;

static void load_stored(void *context) {
    Loading *l = context;
    ProgramSpec spec = l->spec;
    Error error;
    spec.stored = UNPACK(l->arena, kernels, l->kernels);
    wire_require_known_fields(l->arena, &spec.stored->base);
    if (!spec.stored->n_variants)
        arena_fail(l->arena, ERROR_INVALID, "it holds no plan");
    if (!(l->program = program_new(&spec, &error)))
        arena_raise(l->arena, &error);
}

/* Kernels that are sound may still be of no use: they can be too new for this gcd or the driver. */
static Program *load_program(gcd_model *model, const ExportedGraph *graph) {
    Folder *folder = &model->folder;
    Bytes text = folder_read_checked_text(folder, graph->text);
    Loading l = {&folder->arena,
                 {(const char *)text.data, text.len, model->device, GCD__OPTIONS__INIT}};
    Error why;
    error_set(&why, ERROR_UNSUPPORTED, "the directory has no kernels for %s",
              model->device->target);
    if (graph->kernels) {
        l.kernels = folder_read_checked(folder, graph->kernels);
        if (arena_try(l.arena, load_stored, &l, &why))
            return l.program;
        error_wrap(&why, "%s cannot be used", graph->kernels);
    }
    folder_blame(folder, graph->text);
    log_line(graph->kernels ? LOG_WARNING : LOG_INFO, "compiling %s: %s", folder->reading,
             why.message);
    if (!(l.program = program_new(&l.spec, api_error()))) {
        error_wrap(api_error(), "%s; compiling the graph", why.message);
        arena_raise(l.arena, api_error());
    }
    return l.program;
}

static bool is_static_tensor(const Input *input) {
    bool is_static = input->kind_case == GCD__INPUT__KIND_TENSOR;
    for (size_t d = 0; is_static && d < input->tensor->n_sizes; d++)
        is_static = size_is_constant(input->tensor->sizes[d]) &&
                    size_is_constant(input->tensor->strides[d]);
    return is_static;
}

static void add_graph(gcd_model *model, const ExportedGraph *exported) {
    Arena *arena = &model->folder.arena;
    ModelGraph *added = NEW(arena, ModelGraph);
    PUSH(arena, model->graphs, added);
    Program *program = added->program = load_program(model, exported);
    const Graph *graph = program->source.graph;
    size_t given = model->manifest.inputs.count;
    bool fits = graph->n_inputs == given + exported->weights.count &&
                graph->n_outputs == model->manifest.outputs.count;
    for (size_t i = 0; fits && i < graph->n_inputs; i++)
        fits = i < given ? graph->inputs[i]->kind_case == GCD__INPUT__KIND_TENSOR
                         : is_static_tensor(graph->inputs[i]);
    folder_blame(&model->folder, exported->text);
    if (!fits)
        arena_fail(arena, ERROR_INVALID, "its inputs or outputs are not those of " MANIFEST);
    ReplayMode mode;
    require(model, replayer_default_mode(&mode, api_error()) && api_add_replayer(program, mode));
    for (size_t i = given; i < graph->n_inputs; i++)
        program->is_static[FORWARD][i] = true;
}

/* The file holds each weight in row-major order, and the graph has it as the model did. */
static void lay_out(char *to, const Tensor *layout, const char *from) {
    size_t width = (size_t)dtype_info(layout->dtype)->bytes;
    int64_t index[MAX_RANK] = {0}, offset = 0;
    for (int d = 0; d >= 0; from += width) {
        memcpy(to + (size_t)offset * width, from, width);
        for (d = layout->rank - 1; d >= 0 && ++index[d] == layout->sizes[d]; d--) {
            offset -= (index[d] - 1) * layout->strides[d];
            index[d] = 0;
        }
        offset += d >= 0 ? layout->strides[d] : 0;
    }
}

static bool upload(Device *device, Weight *weight, const Tensor *stored, const Tensor *layout) {
    bool lies_right = tensor_matches(stored, layout);
    char *moved = lies_right ? NULL : calloc(weight->bytes, 1);
    if (!lies_right && !moved)
        return error_set(api_error(), ERROR_MEMORY, "out of memory");
    if (moved)
        lay_out(moved, layout, stored->memory.data);
    bool done = gcd_device_alloc(device, weight->bytes, &weight->tensor.data) == GCD_OK &&
                gcd_device_write(device, weight->tensor.data, moved ? moved : stored->memory.data,
                                 weight->bytes) == GCD_OK;
    free(moved);
    return done;
}

static Weight *add_weight(gcd_model *model, const Safetensors *file, const char *name,
                          const Type *type) {
    Arena *arena = &model->folder.arena;
    Tensor stored = safetensors_find(file, name), layout = {0};
    tensor_of_type(&layout, type, NULL);
    if (stored.dtype != layout.dtype || stored.rank != layout.rank ||
        memcmp(stored.sizes, layout.sizes, sizeof stored.sizes) != 0)
        arena_fail(arena, ERROR_INVALID, "'%s' is %s, and the graph takes %s", name,
                   stored.dtype ? tensor_text(arena, &stored) : "missing",
                   tensor_text(arena, &layout));
    Weight *weight = NEW(arena, Weight);
    *weight = (Weight){{NULL, (gcd_dtype)layout.dtype, layout.rank}, tensor_bytes(&layout)};
    memcpy(weight->tensor.sizes, layout.sizes, sizeof layout.sizes);
    memcpy(weight->tensor.strides, layout.strides, sizeof layout.strides);
    PUSH(arena, model->weights, weight);
    require(model, upload(model->device, weight, &stored, &layout));
    return weight;
}

static void keep_initial_value(gcd_model *model, Weight *weight) {
    if (!(weight->initial = malloc(weight->bytes + 1)))
        arena_fail(&model->folder.arena, ERROR_MEMORY, "out of memory");
    require(model, gcd_device_read(model->device, weight->initial, weight->tensor.data,
                                   weight->bytes) == GCD_OK);
}

/* The graphs share each weight that they name. */
static void add_weights(gcd_model *model) {
    Folder *folder = &model->folder;
    Safetensors file =
        safetensors_open(folder, folder_read_checked(folder, model->manifest.weights));
    Table by_name = {0};
    EACH (graph, model->graphs) {
        const Program *program = graph->program;
        EACH (name, model->manifest.graphs.at[graph_at]->weights) {
            size_t input = model->manifest.inputs.count + name_at;
            Weight **slot = (Weight **)table_slot(&folder->arena, &by_name, name, strlen(name));
            if (!*slot)
                *slot =
                    add_weight(model, &file, name, program->source.graph->inputs[input]->tensor);
            if (program_plan(program, FORWARD)->inputs[input]->mutated && !(*slot)->initial)
                keep_initial_value(model, *slot);
            PUSH(&folder->arena, graph->weights, *slot);
        }
    }
}

static void open_model(void *context) {
    gcd_model *model = context;
    model->manifest = manifest_read(&model->folder, model->device->target);
    EACH (graph, model->manifest.graphs)
        add_graph(model, graph);
    add_weights(model);
}

gcd_status gcd_model_open(gcd_device *device, const char *directory, gcd_model **model) {
    Error error;
    if (!(*model = calloc(1, sizeof **model)))
        return api_status(error_set(api_error(), ERROR_MEMORY, "out of memory"));
    **model = (gcd_model){{directory}, device};
    bool done = folder_try(&(*model)->folder, open_model, *model, &error);
    folder_unmap(&(*model)->folder);
    if (done)
        return GCD_OK;
    gcd_model_close(*model);
    *model = NULL;
    *api_error() = error;
    return api_status(false);
}

void gcd_model_close(gcd_model *model) {
    if (!model)
        return;
    EACH (weight, model->weights) {
        gcd_device_free(model->device, weight->tensor.data);
        free(weight->initial);
    }
    EACH (graph, model->graphs)
        gcd_program_free(graph->program);
    folder_close(&model->folder);
    free(model);
}
