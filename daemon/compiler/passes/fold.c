/* Replaces nodes by simpler ones that give the same bits for every input, NaN payloads aside.
 *
 * So for floats x + 0 stays (it changes -0.0), as do x * 0, x - x and x / x (NaN, infinity), and
 * nothing is reassociated. Library functions such as exp are not folded, since the host's round
 * differently from the device's; nor is integer division, which could trap here. */
#include <math.h>

#include "daemon/compiler/passes/passes.h"

enum { LONGEST_SCALING = 8 }; /* ops */

static bool cast_number(DType from, DType to, Number x, Number *result) {
    const DTypeInfo *info = dtype_info(to);
    if (dtype_is_float(from)) {
        if (info->kind == KIND_INTEGER &&
            !(x.real >= (double)info->min && x.real < (double)info->max))
            return false;
        *result = number_of(to, x.real);
        if (to == E4M3 && isnan(result->real)) /* the graph may want it saturated */
            return false;
    } else if (dtype_is_float(to)) {
        result->real = to == F64 ? (double)x.integer : (float)x.integer;
    } else {
        result->integer = dtype_wrap(to, x.integer);
    }
    return true;
}

/* Rounding a float64 result gives the correctly rounded float32 one for these operations. */
static bool compute_real(Op op, double a, double b, double *result) {
    switch (op) {
    case OP_ADD: *result = a + b; return true;
    case OP_SUB: *result = a - b; return true;
    case OP_MUL: *result = a * b; return true;
    case OP_DIV: *result = a / b; return true;
    case OP_NEG: *result = -a; return true;
    case OP_EQ: *result = a == b; return true;
    case OP_NE: *result = a != b; return true;
    case OP_LT: *result = a < b; return true;
    case OP_LE: *result = a <= b; return true;
    default: return false;
    }
}

static bool compute_integer(Op op, int64_t a, int64_t b, uint64_t *result) {
    switch (op) {
    case OP_ADD: *result = (uint64_t)a + (uint64_t)b; return true;
    case OP_SUB: *result = (uint64_t)a - (uint64_t)b; return true;
    case OP_MUL: *result = (uint64_t)a * (uint64_t)b; return true;
    case OP_AND: *result = (uint64_t)(a & b); return true;
    case OP_OR: *result = (uint64_t)(a | b); return true;
    case OP_XOR: *result = (uint64_t)(a ^ b); return true;
    case OP_EQ: *result = a == b; return true;
    case OP_NE: *result = a != b; return true;
    case OP_LT: *result = a < b; return true;
    case OP_LE: *result = a <= b; return true;
    default: return false;
    }
}

static Node *fold_constants(Ir *ir, const Node *node) {
    for (int i = 0; i < node->count; i++)
        if (node->operands[i]->op != OP_CONSTANT)
            return NULL;
    DType from = node->operands[0]->dtype;
    Number a = node->operands[0]->with.constant, result;
    Number b = node->operands[node->count - 1]->with.constant;
    double real;
    uint64_t bits;
    if (node->op == OP_CAST) {
        if (!cast_number(from, node->dtype, a, &result))
            return NULL;
    } else if (dtype_is_float(from) && compute_real(node->op, a.real, b.real, &real)) {
        result = number_of(node->dtype, real);
    } else if (!dtype_is_float(from) && compute_integer(node->op, a.integer, b.integer, &bits)) {
        result.integer = dtype_wrap(node->dtype, (int64_t)bits);
    } else {
        return NULL;
    }
    return ir_constant(ir, node->dtype, node->sizes, result);
}

/* Whether `x op operand` is x. */
static bool is_neutral(Op op, const Node *operand) {
    Number value = operand->with.constant;
    if (operand->op != OP_CONSTANT)
        return false;
    if (dtype_is_float(operand->dtype))
        return op == OP_MUL || op == OP_DIV ? value.real == 1
               : op == OP_ADD || op == OP_SUB
                   ? value.real == 0 && !signbit(value.real) == (op == OP_SUB)
                   : false;
    if (op == OP_MUL || op == OP_DIV || op == OP_AND)
        return value.integer == (op == OP_AND ? dtype_wrap(operand->dtype, -1) : 1);
    return value.integer == 0 && (op == OP_ADD || op == OP_SUB || op == OP_OR || op == OP_XOR);
}

/* Whether casting loses nothing. */
static bool holds(DType wide, DType narrow) {
    const DTypeInfo *w = dtype_info(wide), *n = dtype_info(narrow);
    if (narrow == BOOL || w->kind != n->kind)
        return narrow == BOOL;
    return w->bytes > n->bytes;
}

/* The node that supplies all of this one's elements. */
static Node *supplier(Node *node) {
    while (ir_class(node) == CLASS_VIEW)
        node = node->operands[0];
    return node;
}

/* Models build masks from positions, and some of those masks hide nothing. */
static bool is_always_true(const Node *node) {
    if (node->op != OP_LE && node->op != OP_LT)
        return false;
    Node *a = node->operands[0], *b = node->operands[1];
    return a->op == OP_CONSTANT && supplier(b)->op == OP_IOTA &&
           a->with.constant.integer < (node->op == OP_LE);
}

static Node *fold_pointwise(Ir *ir, const Node *node) {
    Node *a = node->operands[0], *b = node->operands[node->count - 1];
    if (node->op == OP_WHERE && a->op == OP_CONSTANT)
        return node->operands[a->with.constant.integer ? 1 : 2];
    if (is_always_true(node))
        return ir_like(ir, node, 1);
    if (node->op == OP_CAST && a->op == OP_CAST && a->operands[0]->dtype == node->dtype &&
        holds(a->dtype, node->dtype))
        return a->operands[0];
    if (node->count == 2 && is_neutral(node->op, b))
        return a;
    if (node->count == 2 && node->op != OP_SUB && node->op != OP_DIV && is_neutral(node->op, a))
        return b;
    return fold_constants(ir, node);
}

static Node *fold_view(Ir *ir, const Node *node) {
    Node *source = node->operands[0];
    if (source->op == OP_CONSTANT)
        return ir_constant(ir, node->dtype, node->sizes, source->with.constant);
    if (node->op == OP_VIEW && !node->sizes.rank && expr_is(ir_numel(ir, source), 1))
        return ir_reshape(ir, source, node->sizes);
    if (source->op != node->op)
        return NULL;
    if (node->op == OP_RESHAPE)
        return ir_reshape(ir, source->operands[0], node->sizes);
    return ir_view(ir, source->operands[0], node->sizes,
                   map_compose(node->with.map, source->with.map));
}

/* The same elements as they were before a reshape, or NULL. Up to `most` casts, magnitudes,
 * scalings and clamps may have followed it. */
static Node *before_reshape(Ir *ir, const Node *x, int most) {
    if (x->op == OP_RESHAPE)
        return x->operands[0];
    bool is_binary = x->op == OP_MUL || x->op == OP_MIN || x->op == OP_MAX;
    Node *number = is_binary ? supplier(x->operands[1]) : NULL;
    bool fits = number ? number->op == OP_CONSTANT || !number->sizes.rank
                       : x->op == OP_CAST || x->op == OP_ABS;
    Node *earlier = fits && most ? before_reshape(ir, x->operands[0], most - 1) : NULL;
    if (!earlier)
        return NULL;
    if (number && number->op == OP_CONSTANT)
        number = ir_constant(ir, number->dtype, earlier->sizes, number->with.constant);
    return x->op == OP_CAST ? ir_cast(ir, earlier, x->dtype)
                            : ir_pointwise(ir, x->op, earlier, number, NULL);
}

/* Training in float8 seeks each tensor's greatest magnitude in two shapes. */
static Node *fold_maximum(Ir *ir, const Node *node) {
    bool is_of_all = node->with.combiner == OP_MAX && expr_is(ir_numel(ir, node), 1);
    Node *x = is_of_all ? before_reshape(ir, node->operands[0], LONGEST_SCALING) : NULL;
    return x ? ir_reshape(ir, ir_reduce(ir, OP_MAX, x, axes_all(x->sizes.rank)), node->sizes)
             : NULL;
}

/* It also rounds each tensor, and casts that magnitude, in two shapes. Before differentiation,
 * moving a cast would change where gradients are rounded. */
static Node *fold_cast(Ir *ir, const Node *node) {
    bool moves = ir->session->subsystem == SUBSYSTEM_POST_GRAD &&
                 (dtype_is_float8(node->dtype) || expr_is(ir_numel(ir, node), 1));
    Node *x = moves ? before_reshape(ir, node, LONGEST_SCALING) : NULL;
    return x ? ir_reshape(ir, x, node->sizes) : fold_pointwise(ir, node);
}

static Node *simplify(Ir *ir, const Node *node) {
    OpClass class = ir_class(node);
    if (class == CLASS_MEMORY || class == CLASS_STORE || class == CLASS_SOURCE || !node->dtype ||
        node->op == OP_AFTER)
        return NULL;
    if (expr_is(ir_numel(ir, node), 0))
        return ir_like(ir, node, 0);
    if (node->op == OP_REDUCE && expr_is(ir_numel(ir, node->operands[0]), 0))
        return ir_constant(ir, node->dtype, node->sizes,
                           op_identity(node->with.combiner, node->dtype));
    if (node->op == OP_REDUCE)
        return fold_maximum(ir, node);
    if (node->op == OP_CAST)
        return fold_cast(ir, node);
    return class == CLASS_POINTWISE ? fold_pointwise(ir, node)
           : class == CLASS_VIEW    ? fold_view(ir, node)
                                    : NULL;
}

static Node *fold_node(Ir *ir, Node *node, void *context) {
    (void)context;
    for (Node *simpler;
         (simpler = simplify(ir, node)) && session_applies(ir->session, PASS_FOLD, node->call);)
        node = simpler;
    return node;
}

void fold(Ir *ir) {
    ir_rewrite(ir, fold_node, NULL);
}
