/* A gradient that the graph states, as an autograd.Function does:
 *
 *     %g = gcd.backward([%y])
 *     %gx = ...
 *     %z = gcd.attach([%y], [%x], [%gx])
 *
 * z is y, and its gradient g gives x the gradient gx. */
#include "daemon/compiler/lower/rule.h"

static Layout stated_or_dense(const CallSite *s, size_t position, const Node *y) {
    const Type *type = s->call->n_types ? s->call->types[position] : NULL;
    Layout layout = type ? layout_of_type(s->ir, type) : layout_row_major(s->ir, y);
    if (layout.dtype != y->dtype || !dims_equal(&layout.sizes, &y->sizes) ||
        (type && type->storage_case))
        INVALID(s, "result %zu must have the dtype and sizes of its argument, and be no view",
                position);
    return layout;
}

static Nodes forward_results(const CallSite *s) {
    Nodes results = arg_tensors(s, 0, false);
    if (s->call->results != results.count)
        INVALID(s, "it gives a result for each tensor of argument 0");
    EACH (y, results)
        if (!dtype_is_float(y->dtype))
            INVALID(s, "only a float tensor has a gradient");
    return results;
}

void lower_backward(CallSite *s) {
    Ir *ir = s->ir;
    if (ir->open.count)
        INVALID(s, "another backward is still open");
    Nodes results = forward_results(s);
    Backward *backward = NEW(ir->arena, Backward);
    *backward =
        (Backward){ir->call, (int)results.count, NEW_ARRAY(ir->arena, Node *, results.count)};
    EACH (y, results) {
        Layout layout = stated_or_dense(s, y_at, y);
        Attributes with = {.backward = backward, .position = (int)y_at};
        PUSH(ir->arena, ir->open,
             ir_add(ir, (Node){OP_INCOMING, y->dtype, y->sizes, .with = with,
                               .strides = layout.strides}));
        PUSH(ir->arena, *s->values, value_fresh(ir, ir->open.at[y_at], layout, NULL));
    }
}

static Node *note_arrival(Pullback *d, int operand) {
    if (operand)
        d->node->with.backward->arrived[d->node->with.position] = d->g;
    return NULL;
}

/* Only a source that is given a gradient is the results' parent, so that the others' stay None. */
static Node *add_outgoing(CallSite *s, Lineage *lineage) {
    Ir *ir = s->ir;
    Nodes sources = arg_tensors(s, 1, false), gradients = arg_tensors(s, 2, true), operands = {0};
    if (sources.count != gradients.count)
        INVALID(s, "it needs a gradient, or none, for each source");
    EACH (incoming, ir->open)
        PUSH(ir->arena, operands, incoming);
    EACH (x, sources) {
        Node *gradient = gradients.at[x_at];
        Lineage *parent = s->values->at[s->call->args[1]->items[x_at]->value]->history->lineage;
        if (gradient && gradient->dtype != x->dtype)
            INVALID(s, "gradient %zu must have the dtype of its source", x_at);
        if (gradient && !dims_equal(&gradient->sizes, &x->sizes))
            UNSUPPORTED(s, "gradient %zu may have other sizes than its source", x_at);
        if (gradient && parent) {
            PUSH(ir->arena, lineage->parents, parent);
            PUSH(ir->arena, operands, x);
            PUSH(ir->arena, operands, gradient);
        }
    }
    return ir_add(ir, (Node){OP_OUTGOING,
                             .count = (int)operands.count,
                             operands.at,
                             {.backward = ir->open.at[0]->with.backward}});
}

void lower_attach(CallSite *s) {
    Ir *ir = s->ir;
    Nodes results = forward_results(s);
    if (results.count != ir->open.count)
        INVALID(s, "it must close a gcd.backward of the same tensors");
    Lineage *lineage = NEW(ir->arena, Lineage);
    Node *outgoing = add_outgoing(s, lineage);
    Nodes incoming = ir->open;
    ir->open = (Nodes){0};
    EACH (y, results) {
        const Node *g = incoming.at[y_at];
        if (g->dtype != y->dtype || !dims_equal(&g->sizes, &y->sizes))
            INVALID(s, "it must close a gcd.backward of the same tensors");
        Attributes with = {
            .backward = g->with.backward, .derivative = note_arrival, .position = (int)y_at};
        Node *z = ir_detach(ir, y);
        z = s->lineage ? ir_derived(ir, with, 2, (Node *[]){z, outgoing}) : z;
        PUSH(ir->arena, *s->values,
             value_fresh(ir, z, stated_or_dense(s, y_at, y), s->lineage ? lineage : NULL));
    }
}
