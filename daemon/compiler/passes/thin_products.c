/* A matrix product of a few rows takes as long as reading its weights does. As a kernel of our own
 * it can unpack those on the way, and share its launch with the work around it. */
#include "daemon/compiler/passes/passes.h"

enum {
    MOST_NODES = 64,             /* between weights and the inputs that they are made of */
    FEW_IN_FLOAT32 = 4,          /* rows, for which the kernel has no tensor cores */
    LEAST_FOR_A_CLASS = 1 << 16, /* weights, to be worth a variant's compile */
    LONGEST_SUM = 1 << 16, /* past which few columns are better left to a product that splits it */
};

/* Before place_operands() copied it for the library. */
static Node *weights_of(const Node *matmul) {
    Node *w = matmul->operands[1];
    return w->op == OP_COPY && w->with.purpose == COPY_LAYOUT ? w->operands[0] : w;
}

/* The kernel reads along the sum. Weights that must be computed are worth it however they lie. In
 * backward those are activations, which other products need in memory. */
static bool suits(Ir *ir, const Node *node) {
    if (node->op != OP_MATMUL || node->dtype == F64)
        return false;
    const Node *w = weights_of(node), *base = w->location.base;
    const Expr *k = w->sizes.at[1], *n = w->sizes.at[2];
    bool is_computed = !ir->is_backward && (!base || ir_class(base) == CLASS_POINTWISE ||
                                            ir_class(base) == CLASS_INDEXING);
    return expr_is(node->sizes.at[0], 1) && expr_is_constant(n) && n->min > 1 &&
           expr_is_constant(k) && k->min > 0 && k->min % 8 == 0 && k->min <= LONGEST_SUM &&
           (is_computed || (base && expr_is(w->location.strides.at[1], 1))) &&
           (node->sizes.at[1]->max <= FEW_ROWS || n->min >= LEAST_FOR_A_CLASS / k->min) &&
           ir_is_few(ir, node->sizes.at[1],
                     node->dtype == F32 && !is_computed ? FEW_IN_FLOAT32 : FEW_ROWS);
}

static bool is_made_of_inputs(const Node *node, int *budget) {
    OpClass class = ir_class(node);
    bool is_simple = class == CLASS_VIEW || class == CLASS_POINTWISE || class == CLASS_SOURCE ||
                     class == CLASS_INDEXING || node->op == OP_INPUT;
    for (int i = 0; is_simple && i < node->count; i++)
        is_simple = --*budget > 0 && is_made_of_inputs(node->operands[i], budget);
    return is_simple;
}

/* It can then be computed ahead of its turn. */
static bool needs_only_inputs(Node *node) {
    return is_made_of_inputs(node, &(int){MOST_NODES});
}

static bool are_twins(const Node *first, const Node *second) {
    return first->id < second->id && first->operands[0] == second->operands[0] &&
           first->count == second->count && dims_equal(&first->sizes, &second->sizes) &&
           needs_only_inputs(weights_of(second));
}

/* *Twins* multiply the same rows, and their results meet element by element, as the two halves of a
 * gated unit do. Returns each product's twin, by id. */
static Node **find_twins(Ir *ir) {
    Node **twins = NEW_ARRAY(ir->arena, Node *, ir->nodes.count);
    Node **sources = NEW_ARRAY(ir->arena, Node *, ir->nodes.count); /* of each node's elements */
    EACH (node, ir->nodes) {
        Node **source = &sources[node->id];
        *source = suits(ir, node) ? node : NULL;
        bool keeps_order = ir_class(node) == CLASS_POINTWISE || node->op == OP_RESHAPE;
        for (int i = 0; keeps_order && i < node->count; i++) {
            Node *a = *source, *b = sources[node->operands[i]->id];
            if (a && b && !twins[a->id] && !twins[b->id] && (are_twins(a, b) || are_twins(b, a))) {
                twins[a->id] = b;
                twins[b->id] = a;
            }
            *source = a ? a : b;
        }
    }
    return twins;
}

/* A copy that cse() will merge with the node, once that has had its turn. */
static Node *ahead_of_turn(Ir *ir, Node *node) {
    if (ir_contains(ir, node))
        return node;
    Node twin = *node;
    twin.operands = NEW_ARRAY(ir->arena, Node *, (size_t)node->count);
    for (int i = 0; i < node->count; i++)
        twin.operands[i] = ahead_of_turn(ir, node->operands[i]);
    return ir_add(ir, twin);
}

static Node *side_by_side(Ir *ir, Node *left, Node *right) {
    Dims sizes = left->sizes;
    Map map = map_identity(ir, sizes.rank);
    sizes.at[2] = expr_times(sizes.at[2], 2);
    Node *both = ir_pad(ir, left, sizes, map.start, (Number){0});
    map.start.at[2] = left->sizes.at[2];
    return ir_update(ir, both, right, map);
}

static Node *multiply(Ir *ir, Node *x, Node *w) {
    Dims sizes = DIMS(x->sizes.at[0], x->sizes.at[1], w->sizes.at[2]);
    if (!x->location.base)
        x = ir_copy(ir, x, dims_dense(&x->sizes, order_row_major()), COPY_LAYOUT);
    return ir_add(ir, (Node){OP_PRODUCT, F32, sizes, 2, (Node *[]){x, w},
                             .strides = dims_dense(&sizes, order_row_major())});
}

typedef struct {
    Node **twins;
    Table joint; /* by the second of two twins: the product that serves both */
} Products;

static Node *make_thin(Ir *ir, Node *node, void *context) {
    Products *p = context;
    if (node->op != OP_MATMUL)
        return node;
    Node **joint = (Node **)table_slot(ir->arena, &p->joint, &node, sizeof(Node *));
    Node *twin = p->twins[node->id], *sums;
    if (!*joint && !(suits(ir, node) && session_applies(ir->session, PASS_THIN, node->call)))
        return node;
    const Expr *n = node->sizes.at[2], *one = ir_int(ir, 1);
    if (*joint) {
        sums = ir_slice(ir, *joint, 2, n, n, one);
    } else if (twin && !ir_contains(ir, twin) && !twin->replacement &&
               session_applies(ir->session, PASS_THIN, twin->call)) {
        Node *both = side_by_side(ir, weights_of(node), ahead_of_turn(ir, weights_of(twin)));
        sums = multiply(ir, node->operands[0], both);
        *table_slot(ir->arena, &p->joint, &twin, sizeof(Node *)) = sums;
        sums = ir_slice(ir, sums, 2, ir_int(ir, 0), n, one);
    } else {
        sums = multiply(ir, node->operands[0], weights_of(node));
    }
    if (node->count > 2)
        sums = ir_pointwise(ir, OP_ADD, sums, ir_cast(ir, node->operands[2], F32), NULL);
    return ir_cast(ir, sums, node->dtype);
}

void thin_products(Ir *ir) {
    ir_rewrite(ir, make_thin, &(Products){find_twins(ir)});
}
