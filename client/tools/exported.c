#include "client/tools/exported.h"

#include <stdio.h>
#include <string.h>

#include "client/lib/api/model.h"
#include "client/lib/export/safetensors.h"
#include "client/tools/show.h"
#include "common/printable.h"

typedef struct {
    Folder folder;
    const char *data;
    gcd_model *model;
    gcd_tensor *inputs, *outputs;
} Trial;

static void require(Trial *t, gcd_status status) {
    if (status != GCD_OK)
        arena_raise(&t->folder.arena, api_error());
}

static void read_input(Trial *t, const Safetensors *file, const char *name, gcd_tensor *input) {
    Tensor stored = safetensors_find(file, name);
    if (!stored.dtype)
        arena_fail(&t->folder.arena, ERROR_INVALID, "it lacks the input '%s'", name);
    *input = gcd_tensor_of(NULL, (gcd_dtype)stored.dtype, stored.rank, stored.sizes);
    require(t, gcd_device_alloc(t->model->device, tensor_bytes(&stored), &input->owned));
    input->data = input->owned;
    require(t, gcd_device_write(t->model->device, input->data, stored.memory.data,
                                tensor_bytes(&stored)));
}

static void show(Trial *t, const char *role, const char *name, const gcd_tensor *given,
                 Tensor expected) {
    Arena *arena = &t->folder.arena;
    Tensor tensor = {.dtype = (DType)given->dtype, given->rank};
    for (int d = 0; d < given->rank; d++) {
        tensor.sizes[d] = given->sizes[d];
        tensor.strides[d] = given->strides[d];
    }
    void *data = arena_alloc(arena, tensor_bytes(&tensor), 1);
    require(t, gcd_device_read(t->model->device, data, given->data, tensor_bytes(&tensor)));
    printf("%s %s: ", role, make_printable(arena_format(arena, "%s", name)));
    show_values(arena, &tensor, data);
    if (!expected.dtype)
        return;
    expected.memory.data = arena_copy(arena, expected.memory.data, tensor_bytes(&expected));
    show_difference(arena, &tensor, data, &expected);
}

/* The data has the input of such a name, and so cannot have the output. */
static bool is_input(const Manifest *m, const char *name) {
    EACH (input, m->inputs)
        if (!strcmp(input, name))
            return true;
    return false;
}

static void run(void *context) {
    Trial *t = context;
    Folder *folder = &t->folder;
    const Manifest *m = &t->model->manifest;
    Safetensors file = safetensors_open(folder, t->data ? folder_read(folder, t->data)
                                                        : folder_read_checked(folder, m->example));
    t->inputs = NEW_ARRAY(&folder->arena, gcd_tensor, m->inputs.count);
    t->outputs = NEW_ARRAY(&folder->arena, gcd_tensor, m->outputs.count);
    EACH (name, m->inputs)
        read_input(t, &file, name, &t->inputs[name_at]);
    require(
        t, gcd_model_run(t->model, t->inputs, m->inputs.count, t->outputs, m->outputs.count, NULL));
    EACH (name, m->outputs)
        show(t, "output", name, &t->outputs[name_at],
             is_input(m, name) ? (Tensor){0} : safetensors_find(&file, name));
    EACH (name, m->inputs)
        if (model_writes_input(t->model, name_at))
            show(t, "input", name, &t->inputs[name_at], (Tensor){0});
}

bool exported_run(Device *device, const char *directory, const char *data, Error *error) {
    Trial t = {{data ? NULL : directory}, data};
    if (gcd_model_open(device, directory, &t.model) != GCD_OK) {
        *error = *api_error();
        return false;
    }
    bool done = folder_try(&t.folder, run, &t, error);
    for (size_t i = 0; t.inputs && i < t.model->manifest.inputs.count; i++)
        gcd_device_free(device, t.inputs[i].owned);
    for (size_t i = 0; t.outputs && i < t.model->manifest.outputs.count; i++)
        gcd_device_free(device, t.outputs[i].owned);
    folder_close(&t.folder);
    gcd_model_close(t.model);
    return done;
}
