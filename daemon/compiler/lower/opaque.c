/* Calls that no rule takes. The client runs each on operands laid out as in eager. A call that only
 * makes views needs no step: the strides that the graph states say what it does. */
#include <string.h>

#include "common/graph/graph.h"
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
static void refuse_hidden_writes(const CallSite *s, const Values *operands) {
    for (size_t w = 0; w < s->call->n_writes && !is_aten(s->call); w++) {
        size_t sharers = 0;
        EACH (operand, *operands)
            sharers += operand->storage == s->values->at[s->call->writes[w]]->storage;
        if (sharers > 1)
            UNSUPPORTED(s, "it writes to a tensor that shares memory with another argument");
    }
}

/* A Triton kernel has been told eager's strides, gaps and all. */
static Node *private_copy(const CallSite *s, Value *value) {
    Ir *ir = s->ir;
    const Layout *layout = &value->layout;
    Dims strides = op_is_triton(s->call->op)
                       ? layout->strides
                       : dims_dense(&layout->sizes, order_of(&layout->sizes, &layout->strides));
    Node *x = value_read(ir, value);
    return ir_copy(ir, ir->open.count ? ir_after(ir, x, &ir->open) : x, strides, COPY_PRIVATE);
}

static Node *add_step(CallSite *s, const char *reason) {
    Ir *ir = s->ir;
    OpaqueCall *opaque = NEW(ir->arena, OpaqueCall);
    *opaque =
        (OpaqueCall){s->call->op, reason, ir->open.count ? ir->open.at[0]->with.backward : NULL};
    Values values = {0};
    Nodes operands = {0};
    for (size_t a = 0; a < s->call->n_args; a++) {
        for (size_t i = 0; i < s->call->args[a]->n_items; i++) {
            const Item *item = s->call->args[a]->items[i];
            if (item->kind_case == GCD__ITEM__KIND_SIZE)
                PUSH(ir->arena, opaque->scalars, ir_size_of(ir, item->size));
            if (item->kind_case != GCD__ITEM__KIND_VALUE)
                continue;
            Value *value = s->values->at[item->value];
            bool written = is_written(s->call, item->value);
            Node *operand = written ? private_copy(s, value)
                                    : ir_pin(ir, value_read(ir, value), value->layout.strides);
            PUSH(ir->arena, values, value);
            PUSH(ir->arena, operands, operand);
            if (written)
                PUSH(ir->arena, s->writes, ((Write){value, operand}));
        }
    }
    refuse_hidden_writes(s, &values);
    Node *step = ir_add(
        ir, (Node){OP_OPAQUE, .count = (int)operands.count, operands.at, {.opaque = opaque}});
    for (size_t i = 0; i < s->writes.count; i++) {
        Node *copy = s->writes.at[i].node;
        const Storage *storage = s->writes.at[i].target->storage;
        Node after = {OP_MUTATED,
                      copy->dtype,
                      copy->sizes,
                      2,
                      (Node *[]){step, copy},
                      {.position = storage->contents == storage->blank},
                      .strides = copy->strides};
        value_write(ir, (Write){s->writes.at[i].target, ir_add(ir, after)});
    }
    return step;
}

static noreturn void refuse_gradient(Ir *ir, const char *reason) {
    arena_fail(ir->arena, ERROR_UNSUPPORTED, "it needs a gradient, and %s", reason);
}

static Node *missing_derivative(Pullback *d, int operand) {
    (void)operand;
    refuse_gradient(d->ir, d->node->with.context);
}

/* The graph is refused only if a gradient reaches the result: argsort leaves sort's values unused.
 */
static Value *take_result(CallSite *s, Node *step, int position, Layout layout) {
    Ir *ir = s->ir;
    Nodes operands = {0};
    PUSH(ir->arena, operands,
         ir_result(ir, step, position, layout.dtype, layout.sizes, layout.strides));
    if (!s->lineage || !dtype_is_float(layout.dtype))
        return value_fresh(ir, operands.at[0], layout, NULL);
    for (int i = 0; i < step->count; i++)
        PUSH(ir->arena, operands, step->operands[i]);
    Attributes with = {.derivative = missing_derivative, .context = step->with.opaque->reason};
    return value_fresh(ir, ir_derived(ir, with, (int)operands.count, operands.at), layout,
                       s->lineage);
}

void lower_opaque(CallSite *s, const char *reason) {
    Ir *ir = s->ir;
    const Call *call = s->call;
    if (call->n_types != call->results || !(ir->session->options->hosted || only_makes_views(call)))
        UNSUPPORTED(s, "%s", reason);
    for (size_t i = 0; s->lineage && i < call->n_writes; i++)
        if (dtype_is_float(s->values->at[call->writes[i]]->layout.dtype))
            refuse_gradient(ir, reason);
    Node *step = only_makes_views(call) ? NULL : add_step(s, reason);
    int made = 0;
    for (size_t i = 0; i < call->n_types; i++) {
        Layout layout = layout_of_type(ir, call->types[i]);
        Value *value;
        if (!step || call->types[i]->storage_case)
            value = value_strided(ir, s->values->at[call->types[i]->shares], layout);
        else
            value = take_result(s, step, made++, layout);
        PUSH(ir->arena, *s->values, s->recorded ? value : value_detached(ir, value));
    }
}
