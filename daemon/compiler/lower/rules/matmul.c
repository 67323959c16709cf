/* Matrix products. All of them become the one batched primitive, or plain arithmetic. */
#include "daemon/compiler/lower/rule.h"

static const Expr *from_end(const Node *x, int count) {
    return x->sizes.at[x->sizes.rank - count];
}

static Node *sum_of_products(const CallSite *s, Node *a, Node *b, Node *bias) {
    Ir *ir = s->ir;
    Node *rows = ir_unsqueeze(ir, widen(s, a), a->sizes.rank);
    Node *terms = mul(s, rows, ir_unsqueeze(ir, widen(s, b), b->sizes.rank - 2));
    Axes inner = 1u << (terms->sizes.rank - 2);
    Node *sum = ir_squeeze(ir, ir_reduce(ir, OP_ADD, terms, inner), inner);
    return cast(s, bias ? op2(s, OP_ADD, sum, widen(s, bias)) : sum, a->dtype);
}

static Node *as_batch(Ir *ir, Node *x, const Dims *batch) {
    Dims matrix = DIMS(from_end(x, 2), from_end(x, 1));
    x = ir_expand(ir, x, dims_join(batch, &matrix));
    return ir_reshape(ir, x, DIMS(dims_product(ir->algebra, batch), matrix.at[0], matrix.at[1]));
}

Node *formula_product(const CallSite *s, Node *a, Node *b, Node *bias) {
    Ir *ir = s->ir;
    const Expr *k = from_end(a, 1), *n = from_end(b, 1);
    if (a->dtype != b->dtype || (bias && bias->dtype != a->dtype))
        INVALID(s, "its operands have different dtypes");
    if (k != from_end(b, 2))
        INVALID(s, "sizes %s and %s cannot be multiplied", dims_text(ir->arena, &a->sizes),
                dims_text(ir->arena, &b->sizes));
    if (bias && !dims_equal(&bias->sizes, &DIMS(n)))
        return cast(s, op2(s, OP_ADD, widen(s, formula_product(s, a, b, NULL)), widen(s, bias)),
                    a->dtype);
    if (k->min == 0 || k->max == 1 || !dtype_is_float(a->dtype))
        return sum_of_products(s, a, b, bias);

    Dims a_batch = dims_range(&a->sizes, 0, a->sizes.rank - 2);
    Dims b_batch = dims_range(&b->sizes, 0, b->sizes.rank - 2);
    Dims batch = ir_broadcast_sizes(ir, &a_batch, &b_batch);
    Dims sizes = dims_join(&batch, &DIMS(from_end(a, 2), n));
    if (!b_batch.rank) { /* one large product is faster than a batch of small ones */
        a = ir_reshape(ir, a, DIMS(expr_mul(dims_product(ir->algebra, &batch), from_end(a, 2)), k));
        batch.rank = 0;
    }
    a = as_batch(ir, a, &batch);
    return ir_reshape(ir, ir_matmul(ir, a, as_batch(ir, b, &batch), bias), sizes);
}

/* A vector counts as a matrix of one row on the left, and of one column on the right. */
static Node *general_product(CallSite *s, Node *a, Node *b, Node *bias) {
    if (!a->sizes.rank || !b->sizes.rank)
        INVALID(s, "its operands need at least one dimension");
    bool row = a->sizes.rank == 1, column = b->sizes.rank == 1;
    Node *product = formula_product(s, row ? ir_unsqueeze(s->ir, a, 0) : a,
                                    column ? ir_unsqueeze(s->ir, b, 1) : b, bias);
    return ir_squeeze(s->ir, product, (Axes)(row | column << 1) << (product->sizes.rank - 2));
}

static Node *matmul(CallSite *s) {
    return general_product(s, arg_tensor(s, 0), arg_tensor(s, 1), NULL);
}

static Node *linear(CallSite *s) {
    Node *weight = arg_tensor(s, 1);
    if (weight->sizes.rank != 2)
        UNSUPPORTED(s, "the weight is not a matrix");
    return general_product(s, arg_tensor(s, 0), ir_transpose(s->ir, weight, 0, 1),
                           arg_optional(s, 2));
}

static Node *add_product(CallSite *s) {
    Node *addend = arg_tensor(s, 0), *a = arg_tensor(s, 1), *b = arg_tensor(s, 2);
    double beta = arg_real(s, 3, 1), alpha = arg_real(s, 4, 1);
    if (alpha == 1 && beta == 1)
        return general_product(s, a, b, addend);
    if (!dtype_is_float(a->dtype) || alpha == 0)
        UNSUPPORTED(s, "it scales an integer product, or a product by 0");
    /* Eager scales before it rounds, which keeps float16 from overflowing. */
    if (a->dtype == F16)
        UNSUPPORTED(s, "it scales a product of f16");
    Node *result = opk(s, OP_MUL, widen(s, general_product(s, a, b, NULL)), alpha);
    if (beta != 0) /* 0 ignores the addend, NaNs and all */
        result = op2(s, OP_ADD, result, opk(s, OP_MUL, cast(s, addend, result->dtype), beta));
    return cast(s, result, a->dtype);
}

const Rule matmul_rules[] = {
    {"matmul mm bmm mv dot", 2, matmul, .flags = IS_LIBRARY},
    {"linear", 3, linear, .flags = IS_LIBRARY},
    {"addmm baddbmm", 5, add_product, .flags = IS_LIBRARY},
    {0},
};
