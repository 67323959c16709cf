/* Walks the IR backwards, and hands each node's gradient on to its operands. */
#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/ir/formula.h"

typedef struct {
    Ir *ir;
    Backwards *backwards;
    bool *active;     /* by id: it changes with an input that requires a gradient */
    Node **gradients; /* by id: the sum so far */
    Node **inputs;    /* by position */
} Sweep;

bool *differentiate_find_active(const Ir *ir) {
    bool *active = NEW_ARRAY(ir->arena, bool, ir->nodes.count);
    EACH (node, ir->nodes) {
        if (node->op == OP_INPUT)
            active[node->id] = ir->session->graph->inputs[node->with.position]->role ==
                               GCD__INPUT__ROLE__REQUIRES_GRAD;
        bool passes =
            node->op == OP_OUTGOING || (dtype_is_float(node->dtype) && derivative_of(node));
        for (int i = 0; passes && i < node->count; i++)
            active[node->id] |= active[node->operands[i]->id];
    }
    return active;
}

static void accumulate(Ir *ir, Node **sum, const Node *node, Node *term) {
    if (term->dtype != node->dtype || !dims_equal(&term->sizes, &node->sizes))
        COMPILER_BUG(ir->session, "the gradient of a %s has the wrong type",
                     op_info(node->op)->name);
    if (!*sum)
        *sum = term;
    else if (term->op == OP_SCATTER && term->with.combiner == OP_ADD &&
             term->operands[0]->op == OP_CONSTANT)
        *sum = ir_scatter(ir, OP_ADD, *sum, term->operands[1], term->operands + 2);
    else
        *sum = ir_cast(ir, ir_pointwise(ir, OP_ADD, ir_widen(ir, *sum), ir_widen(ir, term), NULL),
                       node->dtype);
}

/* Its arrays are by id, counted from x's. */
Node *differentiate_through(Ir *ir, const Node *y, Node *g, const Node *x) {
    if (y->id < x->id)
        return ir_like(ir, x, 0);
    const bool *varies = ir_find_dependents(ir, x, y);
    Node **gradients = NEW_ARRAY(ir->arena, Node *, (size_t)(y->id - x->id) + 1);
    gradients[y->id - x->id] = g;
    for (int n = y->id; n > x->id; n--) {
        Pullback d = {ir, ir->nodes.at[n], gradients[n - x->id]};
        for (int i = 0; d.g && derivative_of(d.node) && i < d.node->count; i++) {
            const Node *operand = d.node->operands[i];
            bool passes = operand->id >= x->id && varies[operand->id - x->id] &&
                          dtype_is_float(operand->dtype);
            Node *term = passes ? derivative_of(d.node)(&d, i) : NULL;
            if (term)
                accumulate(ir, &gradients[operand->id - x->id], operand, term);
        }
    }
    return gradients[0] ? gradients[0] : ir_like(ir, x, 0);
}

/* The tangents' positions follow the graph's inputs', which keeps them apart. */
static void add_tangents(Sweep *sweep) {
    Ir *ir = sweep->ir;
    int position = (int)ir->inputs.count;
    EACH (output, ir->outputs) {
        if (!output->primal)
            continue;
        Dims strides = dims_dense(&output->sizes, order_of(&output->sizes, &output->strides));
        ir_follow(ir, output->primal);
        output->tangent = ir_add(ir, (Node){OP_INPUT, output->dtype, output->sizes,
                                            .with.position = position++, .strides = strides});
        accumulate(ir, &sweep->gradients[output->primal->id], output->primal, output->tangent);
        output->primal = NULL;
    }
}

static void walk_backwards(void *context) {
    Sweep *sweep = context;
    Ir *ir = sweep->ir;
    size_t count = ir->nodes.count;
    EACH (node, ir->nodes)
        if (node->op == OP_INPUT)
            sweep->inputs[node->with.position] = node;
    add_tangents(sweep);
    for (size_t n = count; n-- > 0;) {
        Pullback d = {ir, ir->nodes.at[n], sweep->gradients[n]};
        bool is_stated = d.node->op == OP_OUTGOING;
        if (!(d.g || is_stated) || !sweep->active[n])
            continue;
        Node **stated = is_stated ? backwards_run(sweep->backwards, d.node) : NULL;
        ir_follow(ir, d.node);
        ir->origin = arena_format(ir->arena, "%s_grad", d.node->origin);
        for (int i = 0; i < d.node->count; i++) {
            Node *operand = d.node->operands[i];
            if (!sweep->active[operand->id])
                continue;
            Node *term = stated ? stated[i] : derivative_of(d.node)(&d, i);
            if (term)
                accumulate(ir, &sweep->gradients[operand->id], operand, term);
        }
    }
}

static void export_gradients(Sweep *sweep) {
    Ir *ir = sweep->ir;
    EACH (gradient, ir->gradients) {
        const Node *input = sweep->inputs[gradient->base];
        Node *sum = input ? sweep->gradients[input->id] : NULL;
        ir->call = sum ? sum->call : 0;
        ir->origin = "copy";
        sum = sum ? sum : ir_constant(ir, gradient->dtype, gradient->sizes, (Number){0});
        gradient->node = ir_copy(ir, sum, gradient->strides, COPY_OUTPUT);
    }
}

static Node *unmark(Ir *ir, Node *node, void *backwards) {
    (void)ir;
    if (backwards_own(backwards, node))
        return NULL;
    return ir_class(node) == CLASS_MARK && node->op != OP_AFTER ? node->operands[0] : node;
}

void differentiate(Ir *ir) {
    Backwards backwards = backwards_find(ir);
    bool wanted = false;
    EACH (output, ir->outputs)
        wanted |= output->primal != NULL;
    if (wanted) {
        Sweep sweep = {ir, &backwards, differentiate_find_active(ir),
                       NEW_ARRAY(ir->arena, Node *, ir->nodes.count),
                       NEW_ARRAY(ir->arena, Node *, ir->inputs.count)};
        ir_blame_call(ir, walk_backwards, &sweep);
        export_gradients(&sweep);
    } else {
        ir->gradients = (Exports){0};
    }
    ir_rewrite(ir, unmark, &backwards);
}
