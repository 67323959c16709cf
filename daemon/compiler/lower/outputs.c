/* The end of the graph: outputs get eager's strides and aliasing, and mutated inputs their data. */
#include "daemon/compiler/lower/value.h"

static Node *materialize(Program *p, Node *node, Dims strides) {
    p->call = node->call;
    return ir_copy(p, node, strides, COPY_OUTPUT);
}

static Export export_tensor(Program *p, const Values *values, uint32_t number) {
    Value *value = values->at[number];
    Storage *storage = value->storage;
    const Layout *layout = &value->layout;
    Export export = {.dtype = layout->dtype,
                     .sizes = layout->sizes,
                     .strides = layout->strides,
                     .offset = layout->offset};
    if (storage->input) {
        export.base = storage->input->with.position;
        export.kind = value == values->at[export.base] ? GCD__OUTPUT__KIND__INPUT
                                                       : GCD__OUTPUT__KIND__VIEW_OF_INPUT;
    } else if (storage->first_output) {
        export.kind = GCD__OUTPUT__KIND__VIEW_OF_OUTPUT;
        export.base = storage->first_output_position;
        export.node = storage->first_output->node;
    } else if (storage->outputs == 1 && dims_are_dense(&layout->sizes, &layout->strides)) {
        /* Nobody can see the rest of the storage. */
        export.node = materialize(p, value_read(p, value), layout->strides);
        export.offset = ir_int(p, 0);
    } else {
        export.node = materialize(p, storage->contents, storage->strides);
    }
    return export;
}

static bool is_stated(const Graph *graph) {
    for (size_t i = 0; i < graph->n_calls; i++)
        if (graph->calls[i]->n_types != graph->calls[i]->results)
            return false;
    return true;
}

static void add_exports(Program *p, const Values *given) {
    const Graph *graph = p->job->graph;
    Values values = {arena_copy(p->arena, given->at, given->count * sizeof(Value *)), given->count};
    /* Without eager's layouts there is no saying how results alias, so each is its own. */
    bool aliases = is_stated(graph);
    for (size_t i = 0; i < graph->n_outputs; i++) {
        if (graph->outputs[i]->kind_case != GCD__ITEM__KIND_VALUE)
            continue;
        Value **value = &values.at[graph->outputs[i]->value];
        if (!aliases && graph->outputs[i]->value >= graph->n_inputs)
            *value = value_fresh(p, value_read(p, *value), (*value)->layout);
        (*value)->storage->outputs++;
    }
    for (size_t i = 0; i < graph->n_outputs; i++) {
        const Item *item = graph->outputs[i];
        Export *export = NEW(p->arena, Export);
        PUSH(p->arena, p->outputs, export);
        if (item->kind_case != GCD__ITEM__KIND_VALUE) {
            export->kind = GCD__OUTPUT__KIND__SCALAR;
            export->scalar = item->kind_case == GCD__ITEM__KIND_SIZE ? ir_size_of(p, item->size)
                                                                     : ir_int(p, item->integer);
            continue;
        }
        *export = export_tensor(p, &values, item->value);
        Storage *storage = values.at[item->value]->storage;
        if (!storage->first_output) {
            storage->first_output = export;
            storage->first_output_position = (int)i;
        }
    }
}

/* Every new value is complete before the first input changes, so no write can disturb a read.
 * Where that is not needed, fusion puts copy and write in one kernel and the copy costs nothing. */
static void add_writes(Program *p, const Values *values) {
    size_t inputs = p->job->graph->n_inputs;
    Node **copies = NEW_ARRAY(p->arena, Node *, inputs);
    for (size_t i = 0; i < inputs; i++) {
        const Storage *storage = values->at[i] ? values->at[i]->storage : NULL;
        if (!storage || storage->contents == storage->input)
            continue;
        p->call = storage->contents->call;
        Dims strides = dims_dense(&storage->input->sizes, ir_order(storage->input));
        copies[i] = ir_copy(p, storage->contents, strides, COPY_PRIVATE);
    }
    for (size_t i = 0; i < inputs; i++) {
        if (!copies[i])
            continue;
        p->call = copies[i]->call;
        ir_add(p, (Node){OP_WRITE,
                         copies[i]->dtype,
                         copies[i]->sizes,
                         1,
                         &copies[i],
                         {.position = (int)i},
                         .strides = values->at[i]->storage->strides});
    }
}

void lower_outputs(Program *p, const Values *values) {
    p->origin = "copy";
    add_exports(p, values);
    add_writes(p, values);
}
