/* A mask or a bias is arithmetic on positions, which PyTorch does in 64 bits. */
#include "daemon/compiler/fuse/body.h"

/* NULL if it is no such integer. */
static const Expr *index_of(Algebra *algebra, const Scalar *scalar) {
    if (!scalar || scalar->dtype != I64)
        return NULL;
    if (scalar->kind == SCALAR_CONSTANT)
        return expr_int(algebra, scalar->constant.integer);
    return scalar->kind == SCALAR_INDEX || scalar->kind == SCALAR_SIZE ? scalar->index : NULL;
}

static bool is_narrow(const Expr *e) {
    return e && e->min >= -NARROW_LIMIT && e->max <= NARROW_LIMIT;
}

static void compare(Scalar *scalar, const Expr *a, const Expr *b) {
    bool is_strict = scalar->op == OP_LT;
    if (is_strict ? expr_proves_lt(a, b) : expr_proves_le(a, b))
        *scalar = (Scalar){SCALAR_CONSTANT, BOOL, .constant.integer = 1};
    else if (is_strict ? expr_proves_le(b, a) : expr_proves_lt(b, a))
        *scalar = (Scalar){SCALAR_CONSTANT, BOOL};
}

void scalar_simplify_indices(Algebra *algebra, Scalar *scalar) {
    Scalar *const *of = scalar->operands;
    const Expr *a = index_of(algebra, of[0]), *b = index_of(algebra, of[1]), *result = NULL;
    if (scalar->op == OP_WHERE && of[0]->kind == SCALAR_CONSTANT) {
        const Scalar *chosen = of[of[0]->constant.integer ? 1 : 2];
        result = chosen->kind == SCALAR_INDEX ? chosen->index : NULL;
    } else if (scalar->op == OP_CHECK && a && of[0]->kind == SCALAR_INDEX) {
        result = a->min >= 0 && expr_proves_lt(a, scalar->index) ? a : NULL;
    } else if ((scalar->op == OP_LT || scalar->op == OP_LE) && a && b) {
        compare(scalar, a, b);
    } else if (is_narrow(a) && is_narrow(b)) {
        result = scalar->op == OP_ADD                                 ? expr_add(a, b)
                 : scalar->op == OP_SUB                               ? expr_sub(a, b)
                 : scalar->op == OP_MUL                               ? expr_mul(a, b)
                 : scalar->op == OP_DIV && a->min >= 0 && b->min > 0  ? expr_div(a, b)
                 : scalar->op == OP_FMOD && a->min >= 0 && b->min > 0 ? expr_mod(a, b)
                                                                      : NULL;
        result = is_narrow(result) ? result : NULL;
    }
    if (result)
        *scalar = (Scalar){SCALAR_INDEX, I64, .index = result};
}
