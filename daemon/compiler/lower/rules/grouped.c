/* The products of a mixture of experts. */
#include "daemon/compiler/gemm/gemm.h"
#include "daemon/compiler/lower/rule.h"

static Node *grouped(Ir *ir, Grouping grouping, Node *a, Node *b, Node *ends) {
    Dims sizes = DIMS(grouping == GEMM_SUM_GROUPS ? ends->sizes.at[0] : ir_int(ir, 1),
                      a->sizes.at[1], b->sizes.at[2]);
    return ir_add(ir, (Node){OP_GROUPED,
                             a->dtype,
                             sizes,
                             3,
                             (Node *[]){a, b, ends},
                             {.position = (int)grouping},
                             .strides = dims_dense(&sizes, order_row_major())});
}

static Node *transposed(Pullback *d, Node *x) {
    return ir_transpose(d->ir, x, 1, 2);
}

/* Operands: the result, and then the product's. The weights' gradient is made in their layout. */
static Node *gradient_by_rows(Pullback *d, int operand) {
    Node *a = d->node->operands[1], *b = d->node->operands[2],
         *ends = d->node->operands[0]->operands[2];
    if (operand < 2)
        return operand ? grouped(d->ir, GEMM_ROW_GROUPS, d->g, transposed(d, b), ends) : NULL;
    return ir_order(b).at[2] == 1
               ? transposed(d, grouped(d->ir, GEMM_SUM_GROUPS, transposed(d, d->g), a, ends))
               : grouped(d->ir, GEMM_SUM_GROUPS, transposed(d, a), d->g, ends);
}

static bool is_whole_packs(const Expr *size) {
    return expr_is_constant(size) && size->min > 0 && size->min % 8 == 0;
}

static Node *grouped_product(CallSite *s) {
    Ir *ir = s->ir;
    Node *a = arg_tensor(s, 0), *b = arg_tensor(s, 1), *ends = arg_optional(s, 2);
    if (!gemm_is_available(ir, a->dtype) || b->dtype != a->dtype || !arg_is_none(s, 3) ||
        arg_dtype(s, 4, a->dtype) != a->dtype)
        UNSUPPORTED(s, "it needs Hopper, 16-bit floats and no bias");
    if (a->sizes.rank != 2 || b->sizes.rank < 2 || b->sizes.rank > 3 || !ends ||
        (b->sizes.rank == 2 && s->lineage))
        UNSUPPORTED(s, "its groups are neither of rows, nor of a sum with no gradient");
    Grouping grouping = b->sizes.rank == 3 ? GEMM_ROW_GROUPS : GEMM_SUM_GROUPS;
    a = ir_unsqueeze(ir, a, 0);
    b = grouping == GEMM_ROW_GROUPS ? b : ir_unsqueeze(ir, b, 0);
    if (ends->dtype != I32 || ends->sizes.rank != 1 || a->sizes.at[2] != b->sizes.at[1] ||
        (grouping == GEMM_ROW_GROUPS && ends->sizes.at[0] != b->sizes.at[0]))
        UNSUPPORTED(s, "its operands' sizes are not known to fit");
    int cut = grouping == GEMM_ROW_GROUPS ? 1 : 2;
    if (!is_whole_packs(a->sizes.at[3 - cut]) || !is_whole_packs(b->sizes.at[2]) ||
        a->sizes.at[cut]->min < 1 || !expr_is_constant(ends->sizes.at[0]) ||
        !ends->sizes.at[0]->min)
        UNSUPPORTED(s, "it may be empty, or its matrices' sides are no fixed multiples of 8");
    Node *product = grouped(ir, grouping, a, b, ends);
    if (grouping == GEMM_SUM_GROUPS)
        return product;
    return ir_squeeze(
        ir,
        ir_derived(ir, (Attributes){.derivative = gradient_by_rows}, 3, (Node *[]){product, a, b}),
        1);
}

const Rule grouped_rules[] = {
    {"_grouped_mm", 5, grouped_product},
    {0},
};
