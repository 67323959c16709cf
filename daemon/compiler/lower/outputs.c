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
    Program *p;
    const Values *values;
    Values outputs; /* NULL for a scalar */
    Table sharers;
} Ending;

static Sharers *sharers_of(Ending *e, const Value *value) {
    void **slot = table_slot(e->p->arena, &e->sharers, &value->storage, sizeof(Storage *));
    return *slot ? *slot : (*slot = NEW(e->p->arena, Sharers));
}

static bool is_stated(const Graph *graph) {
    for (size_t i = 0; i < graph->n_calls; i++)
        if (graph->calls[i]->n_types != graph->calls[i]->results)
            return false;
    return true;
}

static void list_outputs(Ending *e) {
    Program *p = e->p;
    const Graph *graph = p->job->graph;
    /* Without eager's layouts there is no saying how results alias, and without a host nobody to
     * differentiate a view. Then each output is its own. */
    bool trains_alone = p->gradients.count && !p->job->options->hosted;
    bool aliases = is_stated(graph) && !trains_alone;
    for (size_t i = 0; i < graph->n_outputs; i++) {
        const Item *item = graph->outputs[i];
        Value *value = item->kind_case == GCD__ITEM__KIND_VALUE ? e->values->at[item->value] : NULL;
        if (value && !aliases && (trains_alone || item->value >= graph->n_inputs)) {
            Layout layout = value->layout;
            if (!dims_are_dense(&layout.sizes, &layout.strides))
                layout.strides = dims_dense(&layout.sizes, order_row_major());
            layout.offset = ir_int(p, 0);
            value = value_fresh(p, value_read(p, value), layout, value->history->lineage);
        }
        PUSH(p->arena, e->outputs, value);
    }
}

static noreturn void refuse_two_histories(Program *p, const Value *value) {
    p->call = value->storage->contents->call;
    arena_fail(p->arena, ERROR_UNSUPPORTED,
               "an output shares memory with another tensor, and not its gradient");
}

/* The caller differentiates a view by way of its owner, which must then hold the whole storage. */
static void choose_owners(Ending *e) {
    Program *p = e->p;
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
            refuse_two_histories(p, value);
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
            sharers->owner = value_whole(p, value);
            sharers->position = (int)e->outputs.count;
            PUSH(p->arena, e->outputs, sharers->owner);
        }
    }
}

static Node *materialize(Program *p, Node *node, Dims strides) {
    p->call = node->call;
    return ir_copy(p, node, strides, COPY_OUTPUT);
}

static Export export_tensor(Ending *e, Value *value, int position) {
    Program *p = e->p;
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
            refuse_two_histories(p, value);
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
        export.node = materialize(p, value_read(p, value), layout->strides);
        export.offset = ir_int(p, 0);
    } else {
        export.node = materialize(p, storage->contents, storage->strides);
    }
    export.primal = export.requires_grad ? value_read(p, value) : NULL;
    return export;
}

static Export export_scalar(Program *p, const Item *item) {
    return (Export){GCD__OUTPUT__KIND__SCALAR, .scalar = item->kind_case == GCD__ITEM__KIND_SIZE
                                                             ? ir_size_of(p, item->size)
                                                             : ir_int(p, item->integer)};
}

static void add_exports(Ending *e) {
    Program *p = e->p;
    EACH (value, e->outputs) {
        Export export = value ? export_tensor(e, value, (int)value_at)
                              : export_scalar(p, p->job->graph->outputs[value_at]);
        PUSH(p->arena, p->outputs, arena_copy(p->arena, &export, sizeof export));
    }
    EACH (export, p->outputs)
        if (export->kind == GCD__OUTPUT__KIND__VIEW_OF_OUTPUT)
            export->node = p->outputs.at[export->base]->node;
}

/* A write that the host's autograd must know of is left to the host. */
static void add_mutation(Ending *e, Value *input) {
    Program *p = e->p;
    const Node *old = input->storage->input;
    Export *export = NEW(p->arena, Export);
    *export = (Export){.base = old->with.position,
                       .node = input->storage->contents,
                       old->dtype,
                       old->sizes,
                       dims_dense(&old->sizes, ir_order(old)),
                       ir_int(p, 0)};
    if (input->history->lineage == input->history->first || !p->job->options->hosted) {
        PUSH(p->arena, p->mutations, export);
        return;
    }
    export->node = materialize(p, export->node, export->strides);
    export->primal = value_read(p, input);
    export->requires_grad = export->replaces_base = true;
    PUSH(p->arena, p->outputs, export);
    PUSH(p->arena, e->outputs, input);
}

/* Returns the lineages of the outputs that get a gradient. */
static Lineage choose_incoming(Ending *e) {
    Program *p = e->p;
    const Options *options = p->job->options;
    Values differentiable = {0};
    bool has_loss = false;
    EACH (value, e->outputs) {
        const Export *export = p->outputs.at[value_at];
        if (export->primal)
            PUSH(p->arena, differentiable, value);
        has_loss |= export->primal && !export->sizes.rank;
    }
    p->incoming = NEW_ARRAY(p->arena, bool, differentiable.count);
    for (size_t i = 0; i < options->n_incoming; i++) {
        if (options->incoming[i] >= differentiable.count)
            arena_fail(p->arena, ERROR_INVALID, "there is no differentiable output %u",
                       options->incoming[i]);
        p->incoming[options->incoming[i]] = true;
    }
    Lineage ends = {0};
    EACH (value, differentiable) {
        p->incoming[value_at] |= !options->n_incoming && !(has_loss && value->layout.sizes.rank);
        if (p->incoming[value_at])
            PUSH(p->arena, ends.parents, value->history->lineage);
    }
    return ends;
}

static void choose_gradients(Ending *e) {
    Program *p = e->p;
    Lineage found = choose_incoming(e);
    EACH (lineage, found.parents) {
        if (!lineage->reached)
            EACH (parent, lineage->parents)
                PUSH(p->arena, found.parents, parent);
        lineage->reached = true;
    }
    EACH (gradient, p->gradients)
        if (!e->values->at[gradient->base]->history->first->reached)
            gradient->kind = GCD__OUTPUT__KIND__NONE;
}

void lower_outputs(Program *p, const Values *values) {
    Ending e = {p, values};
    p->origin = "copy";
    p->region = 0;
    list_outputs(&e);
    choose_owners(&e);
    add_exports(&e);
    for (size_t i = 0; i < p->inputs.count; i++) {
        Value *input = values->at[i];
        if (input && (input->storage->contents != input->storage->input ||
                      input->history->lineage != input->history->first))
            add_mutation(&e, input);
    }
    choose_gradients(&e);
}
