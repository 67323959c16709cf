/* Calls that no rule takes. The client runs each on operands laid out as in eager. A call that only
 * makes views needs no step: the strides that the graph states say what it does. */
#include <string.h>

#include "daemon/compiler/lower/rule.h"

static bool is_written(const Call *call, uint32_t value) {
    for (size_t i = 0; i < call->n_writes; i++)
        if (call->writes[i] == value)
            return true;
    return false;
}

static bool is_aten(const Call *call) {
    return !strncmp(call->op, "aten.", strlen("aten."));
}

static bool only_makes_views(const Call *call) {
    for (size_t i = 0; i < call->n_types; i++)
        if (!call->types[i]->storage_case)
            return false;
    return call->n_types && !call->n_writes && is_aten(call);
}

/* The op gets a private copy of what it writes, which would hide the write from its other operands.
 * ATen's ops leave such overlap undefined; a custom op may rely on it. */
static void refuse_hidden_writes(const Site *s, const Values *operands) {
    for (size_t w = 0; w < s->call->n_writes && !is_aten(s->call); w++) {
        size_t sharers = 0;
        EACH (operand, *operands)
            sharers += operand->storage == s->values->at[s->call->writes[w]]->storage;
        if (sharers > 1)
            UNSUPPORTED(s, "it writes to a tensor that shares memory with another argument");
    }
}

static Node *private_copy(Program *p, Value *value) {
    const Layout *layout = &value->layout;
    Dims strides = dims_dense(&layout->sizes, order_of(&layout->sizes, &layout->strides));
    return ir_copy(p, value_read(p, value), strides, COPY_PRIVATE);
}

static Node *add_step(Site *s, const char *reason) {
    Program *p = s->p;
    OpaqueCall *opaque = NEW(p->arena, OpaqueCall);
    *opaque = (OpaqueCall){s->call->op, reason};
    Values values = {0};
    Nodes operands = {0};
    for (size_t a = 0; a < s->call->n_args; a++) {
        for (size_t i = 0; i < s->call->args[a]->n_items; i++) {
            const Item *item = s->call->args[a]->items[i];
            if (item->kind_case == GCD__ITEM__KIND_SIZE)
                PUSH(p->arena, opaque->scalars, ir_size_of(p, item->size));
            if (item->kind_case != GCD__ITEM__KIND_VALUE)
                continue;
            Value *value = s->values->at[item->value];
            bool written = is_written(s->call, item->value);
            Node *operand = written ? private_copy(p, value)
                                    : ir_pin(p, value_read(p, value), value->layout.strides);
            PUSH(p->arena, values, value);
            PUSH(p->arena, operands, operand);
            if (written)
                PUSH(p->arena, s->writes, ((Write){value, operand}));
        }
    }
    refuse_hidden_writes(s, &values);
    Node *step =
        ir_add(p, (Node){OP_OPAQUE, .count = (int)operands.count, operands.at, {.opaque = opaque}});
    for (size_t i = 0; i < s->writes.count; i++) {
        Node *copy = s->writes.at[i].node;
        Node after = {OP_MUTATED,
                      copy->dtype,
                      copy->sizes,
                      2,
                      (Node *[]){step, copy},
                      .strides = copy->strides};
        value_write(p, (Write){s->writes.at[i].target, ir_add(p, after)});
    }
    return step;
}

static noreturn void refuse_gradient(Program *p, const char *reason) {
    arena_fail(p->arena, ERROR_UNSUPPORTED, "it needs a gradient, and %s", reason);
}

static Node *missing_derivative(Pullback *d, int operand) {
    (void)operand;
    refuse_gradient(d->p, d->node->with.context);
}

/* The graph is refused only if a gradient reaches the result: argsort leaves sort's values unused.
 */
static Value *take_result(Site *s, Node *step, int position, Layout layout) {
    Program *p = s->p;
    Nodes operands = {0};
    PUSH(p->arena, operands,
         ir_result(p, step, position, layout.dtype, layout.sizes, layout.strides));
    if (!s->lineage || !dtype_is_float(layout.dtype))
        return value_fresh(p, operands.at[0], layout, NULL);
    for (int i = 0; i < step->count; i++)
        PUSH(p->arena, operands, step->operands[i]);
    Attributes with = {.derivative = missing_derivative, .context = step->with.opaque->reason};
    return value_fresh(p, ir_derived(p, with, (int)operands.count, operands.at), layout,
                       s->lineage);
}

void lower_opaque(Site *s, const char *reason) {
    Program *p = s->p;
    const Call *call = s->call;
    if (call->n_types != call->results || !(p->job->options->hosted || only_makes_views(call)))
        UNSUPPORTED(s, "%s", reason);
    for (size_t i = 0; s->lineage && i < call->n_writes; i++)
        if (dtype_is_float(s->values->at[call->writes[i]]->layout.dtype))
            refuse_gradient(p, reason);
    Node *step = only_makes_views(call) ? NULL : add_step(s, reason);
    int made = 0;
    for (size_t i = 0; i < call->n_types; i++) {
        Layout layout = layout_of_type(p, call->types[i]);
        Value *value;
        if (!step || call->types[i]->storage_case)
            value = value_strided(p, s->values->at[call->types[i]->shares], layout);
        else
            value = take_result(s, step, made++, layout);
        PUSH(p->arena, *s->values, s->recorded ? value : value_detached(p, value));
    }
}
