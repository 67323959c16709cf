/* Walks the program backwards, and hands each node's gradient on to its operands. */
#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/ir/formula.h"

typedef struct {
    Program *p;
    bool *active;     /* by id: it changes with an input that requires a gradient */
    Node **gradients; /* by id: the sum so far */
    Node **inputs;    /* by position */
} Walk;

static void find_active(Walk *w) {
    Program *p = w->p;
    EACH (node, p->nodes) {
        bool *active = &w->active[node->id];
        if (node->op == OP_INPUT) {
            w->inputs[node->with.position] = node;
            *active =
                p->job->graph->inputs[node->with.position]->role == GCD__INPUT__ROLE__REQUIRES_GRAD;
        }
        for (int i = 0; dtype_is_float(node->dtype) && derivative_of(node) && i < node->count; i++)
            *active |= w->active[node->operands[i]->id];
    }
}

static void accumulate(Walk *w, const Node *node, Node *term) {
    Node **sum = &w->gradients[node->id];
    if (term->dtype != node->dtype || !dims_equal(&term->sizes, &node->sizes))
        JOB_BUG(w->p->job, "the gradient of a %s has the wrong type", op_info(node->op)->name);
    if (!*sum)
        *sum = term;
    else if (term->op == OP_SCATTER && term->with.combiner == OP_ADD &&
             term->operands[0]->op == OP_CONSTANT)
        *sum = ir_scatter(w->p, OP_ADD, *sum, term->operands[1], term->operands + 2);
    else
        *sum = cast(w, op2(w, OP_ADD, widen(w, *sum), widen(w, term)), node->dtype);
}

/* The tangents' positions follow the graph's inputs', which keeps them apart. */
static void add_tangents(Walk *w) {
    Program *p = w->p;
    int position = (int)p->inputs.count;
    EACH (output, p->outputs) {
        if (!output->primal)
            continue;
        Dims strides = dims_dense(&output->sizes, order_of(&output->sizes, &output->strides));
        ir_follow(p, output->primal);
        output->tangent = ir_add(p, (Node){OP_INPUT, output->dtype, output->sizes,
                                           .with.position = position++, .strides = strides});
        accumulate(w, output->primal, output->tangent);
        output->primal = NULL;
    }
}

static void walk_backwards(void *context) {
    Walk *w = context;
    Program *p = w->p;
    size_t count = p->nodes.count;
    find_active(w);
    add_tangents(w);
    for (size_t n = count; n-- > 0;) {
        Pullback d = {p, p->nodes.at[n], w->gradients[n]};
        if (!d.g || !w->active[n])
            continue;
        ir_follow(p, d.node);
        p->origin = arena_format(p->arena, "%s_grad", d.node->origin);
        for (int i = 0; i < d.node->count; i++) {
            Node *operand = d.node->operands[i];
            Node *term = w->active[operand->id] ? derivative_of(d.node)(&d, i) : NULL;
            if (term)
                accumulate(w, operand, term);
        }
    }
}

static void export_gradients(Walk *w) {
    Program *p = w->p;
    EACH (gradient, p->gradients) {
        const Node *input = w->inputs[gradient->base];
        Node *sum = input ? w->gradients[input->id] : NULL;
        p->call = sum ? sum->call : 0;
        p->origin = "copy";
        sum = sum ? sum : ir_constant(p, gradient->dtype, gradient->sizes, (Number){0});
        gradient->node = ir_copy(p, sum, gradient->strides, COPY_OUTPUT);
    }
}

static Node *unmark(Program *p, Node *node, void *context) {
    (void)p, (void)context;
    return ir_class(node) == CLASS_MARK ? node->operands[0] : node;
}

void differentiate(Program *p) {
    bool wanted = false;
    EACH (output, p->outputs)
        wanted |= output->primal != NULL;
    if (wanted) {
        Walk w = {p, NEW_ARRAY(p->arena, bool, p->nodes.count),
                  NEW_ARRAY(p->arena, Node *, p->nodes.count),
                  NEW_ARRAY(p->arena, Node *, p->inputs.count)};
        ir_blame_call(p, walk_backwards, &w);
        export_gradients(&w);
    } else {
        p->gradients = (Exports){0};
    }
    ir_rewrite(p, unmark, NULL);
}
