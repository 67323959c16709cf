/* The end of the graph: outputs get eager's strides and aliasing, and mutated inputs their data. */
#include "daemon/compiler/lower/value.h"

/* The outputs that lie in one storage. One is its owner, and the others are views of that. */
typedef struct {
    int count;
    bool varied; /* they are not all one tensor */
    Value *owner;
    int position; /* the owner's */
} Sharers;

typedef struct {
    Ir *ir;
    const Values *values;
    Values outputs; /* NULL for a scalar */
    Table sharers;
} Ending;

static Sharers *sharers_of(Ending *e, const Value *value) {
    void **slot = table_slot(e->ir->arena, &e->sharers, &value->storage, sizeof(Storage *));
    return *slot ? *slot : (*slot = NEW(e->ir->arena, Sharers));
}

static bool is_stated(const Graph *graph) {
    for (size_t i = 0; i < graph->n_calls; i++)
        if (graph->calls[i]->n_types != graph->calls[i]->results)
            return false;
    return true;
}

static void list_outputs(Ending *e) {
    Ir *ir = e->ir;
    const Graph *graph = ir->session->graph;
    /* Without eager's layouts there is no saying how results alias, and without a host nobody to
     * differentiate a view. Then each output is its own. */
    bool trains_alone = ir->gradients.count && !ir->session->options->hosted;
    bool aliases = is_stated(graph) && !trains_alone;
    for (size_t i = 0; i < graph->n_outputs; i++) {
        const Item *item = graph->outputs[i];
        Value *value = item->kind_case == GCD__ITEM__KIND_VALUE ? e->values->at[item->value] : NULL;
        if (value && !aliases && (trains_alone || item->value >= graph->n_inputs)) {
            Layout layout = value->layout;
            if (!dims_are_dense(&layout.sizes, &layout.strides))
                layout.strides = dims_dense(&layout.sizes, order_row_major());
            layout.offset = ir_int(ir, 0);
            value = value_fresh(ir, value_read(ir, value), layout, value->history->lineage);
        }
        PUSH(ir->arena, e->outputs, value);
    }
}

static noreturn void refuse_two_histories(Ir *ir, const Value *value) {
    ir->call = value->storage->contents->call;
    arena_fail(ir->arena, ERROR_UNSUPPORTED,
               "an output shares memory with another tensor, and not its gradient");
}

/* The caller differentiates a view by way of its owner, which must then hold the whole storage. */
static void choose_owners(Ending *e) {
    Ir *ir = e->ir;
    size_t named = e->outputs.count;
    for (size_t i = 0; i < named; i++) {
        Value *value = e->outputs.at[i];
        Sharers *sharers = value && !value->storage->input ? sharers_of(e, value) : NULL;
        if (!sharers)
            continue;
        const Value *owner = sharers->owner;
        sharers->count++;
        sharers->varied |= owner && owner != value;
        if (owner && owner->history != value->history && owner->history->lineage &&
            value->history->lineage)
            refuse_two_histories(ir, value);
        if (!owner ||
            (value->history->lineage && (!owner->history->lineage || owner->node != owner->root))) {
            sharers->position = owner == value ? sharers->position : (int)i;
            sharers->owner = value;
        }
    }
    for (size_t i = 0; i < named; i++) {
        Value *value = e->outputs.at[i];
        Sharers *sharers = value && !value->storage->input ? sharers_of(e, value) : NULL;
        if (sharers && sharers->owner == value && sharers->varied && value->history->lineage &&
            value->node != value->root) {
            sharers->owner = value_whole(ir, value);
            sharers->position = (int)e->outputs.count;
            PUSH(ir->arena, e->outputs, sharers->owner);
        }
    }
}

static Node *materialize(Ir *ir, Node *node, Dims strides) {
    ir->call = node->call;
    return ir_copy(ir, node, strides, COPY_OUTPUT);
}

static Export export_tensor(Ending *e, Value *value, int position) {
    Ir *ir = e->ir;
    const Storage *storage = value->storage;
    const Layout *layout = &value->layout;
    Export export = {.dtype = layout->dtype,
                     .sizes = layout->sizes,
                     .strides = layout->strides,
                     .offset = layout->offset,
                     .requires_grad = value->history->lineage};
    if (storage->input) {
        export.base = storage->input->with.position;
        const Value *input = e->values->at[export.base];
        if (export.requires_grad && value->history != input->history)
            refuse_two_histories(ir, value);
        export.kind = value == input ? GCD__OUTPUT__KIND__INPUT : GCD__OUTPUT__KIND__VIEW_OF_INPUT;
        return export;
    }
    const Sharers *sharers = sharers_of(e, value);
    if (sharers->position != position) {
        export.kind = GCD__OUTPUT__KIND__VIEW_OF_OUTPUT;
        export.base = sharers->position;
        return export;
    }
    if (sharers->count == 1 && dims_are_dense(&layout->sizes, &layout->strides)) {
        /* Nobody can see the rest of the storage. */
        export.node = materialize(ir, value_read(ir, value), layout->strides);
        export.offset = ir_int(ir, 0);
    } else {
        export.node = materialize(ir, storage->contents, storage->strides);
    }
    export.primal = export.requires_grad ? value_read(ir, value) : NULL;
    return export;
}

static Export export_scalar(Ir *ir, const Item *item) {
    return (Export){GCD__OUTPUT__KIND__SCALAR, .scalar = item->kind_case == GCD__ITEM__KIND_SIZE
                                                             ? ir_size_of(ir, item->size)
                                                             : ir_int(ir, item->integer)};
}

static void add_exports(Ending *e) {
    Ir *ir = e->ir;
    EACH (value, e->outputs) {
        Export export = value ? export_tensor(e, value, (int)value_at)
                              : export_scalar(ir, ir->session->graph->outputs[value_at]);
        PUSH(ir->arena, ir->outputs, arena_copy(ir->arena, &export, sizeof export));
    }
    EACH (export, ir->outputs)
        if (export->kind == GCD__OUTPUT__KIND__VIEW_OF_OUTPUT)
            export->node = ir->outputs.at[export->base]->node;
}

/* A write that the host's autograd must know of is left to the host. */
static void add_mutation(Ending *e, Value *input) {
    Ir *ir = e->ir;
    const Node *old = input->storage->input;
    Export *export = NEW(ir->arena, Export);
    *export = (Export){.base = old->with.position,
                       .node = input->storage->contents,
                       old->dtype,
                       old->sizes,
                       dims_dense(&old->sizes, ir_order(old)),
                       ir_int(ir, 0)};
    if (input->history->lineage == input->history->first || !ir->session->options->hosted) {
        PUSH(ir->arena, ir->mutations, export);
        return;
    }
    export->node = materialize(ir, export->node, export->strides);
    export->primal = value_read(ir, input);
    export->requires_grad = export->replaces_base = true;
    PUSH(ir->arena, ir->outputs, export);
    PUSH(ir->arena, e->outputs, input);
}

/* Returns the lineages of the outputs that get a gradient. */
static Lineage choose_incoming(Ending *e) {
    Ir *ir = e->ir;
    const Options *options = ir->session->options;
    Values differentiable = {0};
    bool has_loss = false;
    EACH (value, e->outputs) {
        const Export *export = ir->outputs.at[value_at];
        if (export->primal)
            PUSH(ir->arena, differentiable, value);
        has_loss |= export->primal && !export->sizes.rank;
    }
    ir->incoming = NEW_ARRAY(ir->arena, bool, differentiable.count);
    for (size_t i = 0; i < options->n_incoming; i++) {
        if (options->incoming[i] >= differentiable.count)
            arena_fail(ir->arena, ERROR_INVALID, "there is no differentiable output %u",
                       options->incoming[i]);
        ir->incoming[options->incoming[i]] = true;
    }
    Lineage ends = {0};
    EACH (value, differentiable) {
        ir->incoming[value_at] |= !options->n_incoming && !(has_loss && value->layout.sizes.rank);
        if (ir->incoming[value_at])
            PUSH(ir->arena, ends.parents, value->history->lineage);
    }
    return ends;
}

static void choose_gradients(Ending *e) {
    Ir *ir = e->ir;
    Lineage found = choose_incoming(e);
    EACH (lineage, found.parents) {
        if (!lineage->reached)
            EACH (parent, lineage->parents)
                PUSH(ir->arena, found.parents, parent);
        lineage->reached = true;
    }
    EACH (gradient, ir->gradients)
        if (!e->values->at[gradient->base]->history->first->reached)
            gradient->kind = GCD__OUTPUT__KIND__NONE;
}

void lower_outputs(Ir *ir, const Values *values) {
    Ending e = {ir, values};
    ir->origin = "copy";
    ir->region = 0;
    list_outputs(&e);
    choose_owners(&e);
    add_exports(&e);
    for (size_t i = 0; i < ir->inputs.count; i++) {
        Value *input = values->at[i];
        if (input && (input->storage->contents != input->storage->input ||
                      input->history->lineage != input->history->first))
            add_mutation(&e, input);
    }
    choose_gradients(&e);
}
