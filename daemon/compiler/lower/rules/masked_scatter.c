/* masked_scatter, by which models put an image's embeddings among a text's. A running count of the
 * mask says which part of the source each place takes. */
#include "daemon/compiler/lower/window.h"

/* One warp does the counting, so a longer mask is left to PyTorch. */
enum { MAX_COUNTED = 1 << 16 };

/* The mask as a column, without the last dimensions along which it is only expanded. */
static Node *mask_of_rows(CallSite *s, Dims sizes, const Expr **row) {
    Ir *ir = s->ir;
    const Expr *one = *row = ir_int(ir, 1);
    const Layout *given = &arg_value(s, 1)->layout;
    Node *mask = ir_expand(ir, arg_tensor(s, 1), sizes);
    for (int d = sizes.rank - 1, k = given->sizes.rank - 1; d >= 0; d--, k--) {
        if (k >= 0 && !expr_is(given->sizes.at[k], 1) && !expr_is(given->strides.at[k], 0))
            break;
        mask = ir_slice(ir, mask, d, ir_int(ir, 0), one, one);
        *row = expr_mul(*row, sizes.at[d]);
    }
    return ir_reshape(ir, mask, DIMS(ir_numel(ir, mask), one));
}

static Node *masked_scatter(CallSite *s) {
    Ir *ir = s->ir;
    Node *x = arg_tensor(s, 0), *source = arg_tensor(s, 2);
    if (arg_tensor(s, 1)->dtype != BOOL || source->dtype != x->dtype)
        INVALID(s, "it needs a mask of bool, and a source of the input's dtype");
    Dims sizes = ir_broadcast_sizes(ir, &x->sizes, &arg_tensor(s, 1)->sizes);
    if (dims_product(ir->algebra, &sizes)->min < 1)
        UNSUPPORTED(s, "the result may be empty");
    const Expr *row, *supply = ir_numel(ir, source);
    Node *mask = mask_of_rows(s, sizes, &row);
    if (expr_hint(mask->sizes.at[0]) > MAX_COUNTED)
        UNSUPPORTED(s, "the mask has over %d elements of its own", MAX_COUNTED);
    Node *earlier = opk(s, OP_SUB, ir_scan(ir, OP_ADD, cast(s, mask, I64), 0), 1);
    Node *at =
        op2(s, OP_ADD, mul(s, opk(s, OP_MAX, earlier, 0), ir_size(ir, row)), counting(ir, row, 0));
    at = ir_check(ir, where(s, mask, at, clamp_index(ir, at, supply)), supply);
    Node *taken = ir_gather(ir, ir_reshape(ir, source, DIMS(supply)), at->sizes, &at);
    Node *kept = ir_reshape(ir, ir_expand(ir, x, sizes), at->sizes);
    return ir_reshape(ir, where(s, mask, taken, kept), sizes);
}

const Rule masked_scatter_rules[] = {
    {"masked_scatter", 3, masked_scatter},
    {0},
};
