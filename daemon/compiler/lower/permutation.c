#include "daemon/compiler/lower/permutation.h"

#include "daemon/compiler/ir/formula.h"
#include "daemon/compiler/ir/known.h"

static Node *no_gradient(Pullback *d, int operand) {
    (void)d, (void)operand;
    return NULL;
}

Node *permutation_mark(Ir *ir, Node *positions) {
    return ir_derived(ir, (Attributes){.derivative = no_gradient}, 1, &positions);
}

bool permutation_is(const Node *node) {
    while (node && node->op == OP_DETACH)
        node = node->operands[0];
    return node && node->dtype == I64 && node->sizes.rank == 1 &&
           (node->with.derivative == no_gradient || node->op == OP_IOTA);
}

/* Operands: the rows, x, and the indices that put the rows in x's order. */
static Node *unpermuted(Pullback *d, int operand) {
    if (operand != 1)
        return NULL;
    const Node *x = d->node->operands[1];
    Node *ordered = ir_gather(d->ir, d->g, d->g->sizes, d->node->operands + 2);
    if (dims_equal(&ordered->sizes, &x->sizes))
        return ordered;
    Dims sizes = x->sizes;
    dims_insert(&sizes, 1, d->node->with.size);
    Node *sums = ir_reduce(d->ir, OP_ADD, widen(d, ir_reshape(d->ir, ordered, sizes)), 1u << 1);
    return cast(d, ir_reshape(d->ir, sums, x->sizes), x->dtype);
}

static Node *derive(Ir *ir, Node *rows, Node *x, Node *permutation, const Expr *times) {
    const Expr *count = rows->sizes.at[0];
    Node *places = ir_iota(ir, DIMS(count), 0), *operands[2 + MAX_DIMS] = {rows, x};
    Node *inverse = ir_scatter(ir, OP_COPY, ir_like(ir, places, 0), places, &permutation);
    Dims column = dims_filled(x->sizes.rank, ir_int(ir, 1));
    column.at[0] = count;
    operands[2] = ir_expand(ir, ir_reshape(ir, ir_check(ir, inverse, count), column), rows->sizes);
    for (int d = 1; d < x->sizes.rank; d++)
        operands[2 + d] = ir_iota(ir, rows->sizes, d);
    Attributes with = {.derivative = unpermuted, .size = times};
    return ir_derived(ir, with, 2 + x->sizes.rank, operands);
}

Node *permutation_derive(Ir *ir, Node *rows, Node *x, Node *index) {
    while (index->op == OP_DETACH)
        index = index->operands[0];
    const Expr *times = ir_int(ir, 1);
    if (index->op == OP_DIV && x->sizes.rank < MAX_DIMS) {
        Dims anywhere = known_any_index(index);
        times = known_at(ir, index->operands[1], &anywhere).integer;
        index = index->operands[0];
    }
    bool is_even = permutation_is(index) && times && expr_is_constant(times) && times->min > 0 &&
                   index->sizes.at[0] == expr_mul(x->sizes.at[0], times);
    return is_even ? derive(ir, rows, x, index, times) : rows;
}
