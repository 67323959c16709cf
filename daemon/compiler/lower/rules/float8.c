/* The 8-bit floats. As in eager, they are converted, moved and multiplied as matrices, and no other
 * arithmetic takes them. */
#include <string.h>

#include "daemon/compiler/lower/rule.h"

/* Rules, by the first of their names. Only the first kind takes other floats beside a float8. */
static const char CONVERTING[] = " _to_copy copy fill full full_like new_full zeros_like ones_like "
                                 "new_zeros new_ones _scaled_mm ";
static const char MOVING[] =
    " clone zero zeros ones cat stack repeat flip roll constant_pad_nd where embedding index "
    "index_select gather index_copy index_put slice_scatter select_scatter alias_copy view_copy "
    "permute_copy transpose_copy t_copy expand_copy squeeze_copy unsqueeze_copy unbind_copy "
    "split_with_sizes_copy ";

static bool is_among(const CallSite *s, const char *names) {
    return strstr(names, arena_format(s->ir->arena, " %s ", s->ir->origin));
}

static DType dtype_of_item(const CallSite *s, const Item *item) {
    return item->kind_case == GCD__ITEM__KIND_VALUE   ? s->values->at[item->value]->layout.dtype
           : item->kind_case == GCD__ITEM__KIND_DTYPE ? (DType)item->dtype
                                                      : NO_DTYPE;
}

void site_check_float8(const CallSite *s) {
    unsigned floats = 0;
    for (size_t a = 0; a < s->call->n_args; a++) {
        for (size_t i = 0; i < s->call->args[a]->n_items; i++) {
            DType dtype = dtype_of_item(s, s->call->args[a]->items[i]);
            floats |= (unsigned)dtype_is_float(dtype) << dtype;
        }
    }
    if (!(floats & (1u << E4M3 | 1u << E5M2)) || (s->rule->flags & IS_VIEW) ||
        is_among(s, CONVERTING))
        return;
    if (!is_among(s, MOVING) || floats & (floats - 1))
        UNSUPPORTED(s, "it would compute in an 8-bit float");
}

static Node *library_product(CallSite *s, Layout result) {
    Gcd__Library *library = MESSAGE(s->ir->arena, library);
    library->op = GCD__LIBRARY__OP__SCALED_PRODUCT;
    ADD(s->ir->arena, library, integers, arg_bool(s, 7, false));
    Node *operands[5];
    int count = arg_is_none(s, 4) ? 4 : 5;
    for (int i = 0; i < count; i++)
        operands[i] = arg_pinned(s, i);
    Node *step = ir_library(s->ir, library, count, operands);
    return ir_result(s->ir, step, 0, result.dtype, result.sizes, result.strides);
}

/* One number, or one for each index of the product's dimension `dim`. */
static Node *scale_along(CallSite *s, int dim, const Node *product) {
    Node *scale = arg_float(s, 2 + dim);
    Dims each = DIMS(ir_int(s->ir, 1), ir_int(s->ir, 1));
    if (expr_is(ir_numel(s->ir, scale), 1))
        return ir_reshape(s->ir, scale, each);
    each.at[dim] = product->sizes.at[dim];
    if (!dims_equal(&scale->sizes, &each))
        UNSUPPORTED(s, "scales by blocks need PyTorch");
    return scale;
}

static Node *plain_product(CallSite *s, Node *a, Node *b) {
    Node *y = formula_product(s, widen(s, a), widen(s, b), NULL), *bias = arg_optional(s, 4);
    for (int dim = 0; dim < 2; dim++)
        y = mul(s, y, cast(s, scale_along(s, dim, y), F32));
    return cast(s, bias ? op2(s, OP_ADD, y, cast(s, bias, F32)) : y, arg_dtype(s, 6, a->dtype));
}

/* PyTorch gives it no gradient: its callers spell out their backward. */
static Node *scaled_product(CallSite *s) {
    Node *a = arg_tensor(s, 0), *b = arg_tensor(s, 1);
    if (a->sizes.rank != 2 || b->sizes.rank != 2 || !dtype_is_float8(a->dtype) ||
        !dtype_is_float8(b->dtype))
        INVALID(s, "its operands must be matrices of 8-bit floats");
    if (s->lineage || !arg_is_none(s, 5))
        UNSUPPORTED(s, "it needs a gradient, or scales its result");
    Layout stated;
    bool has_library = s->ir->session->options->hosted && site_stated(s, &stated);
    return has_library ? library_product(s, stated) : plain_product(s, a, b);
}

const Rule float8_rules[] = {
    {"_scaled_mm", 8, scaled_product, .flags = IS_LIBRARY},
    {0},
};
