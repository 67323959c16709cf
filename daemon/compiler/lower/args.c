/* Reads a call's arguments, and says which one is wrong. */
#include <inttypes.h>

#include "daemon/compiler/lower/rule.h"

static const Arg *given(const CallSite *s, int position) {
    const Arg *arg = (size_t)position < s->call->n_args ? s->call->args[position] : NULL;
    return arg && (arg->is_list || arg->items[0]->kind_case) ? arg : NULL;
}

static noreturn void expected(const CallSite *s, int position, const char *what) {
    INVALID(s, "argument %d must be %s", position, what);
}

static const Item *single(const CallSite *s, int position, Gcd__Item__KindCase kind,
                          const char *what) {
    const Arg *arg = given(s, position);
    if (!arg || arg->is_list || arg->items[0]->kind_case != kind)
        expected(s, position, what);
    return arg->items[0];
}

static bool is(const CallSite *s, int position, Gcd__Item__KindCase kind) {
    const Arg *arg = given(s, position);
    return arg && !arg->is_list && arg->items[0]->kind_case == kind;
}

bool arg_is_none(const CallSite *s, int position) {
    return !given(s, position);
}

bool arg_is_tensor(const CallSite *s, int position) {
    return is(s, position, GCD__ITEM__KIND_VALUE);
}

bool arg_is_symbolic(const CallSite *s, int position) {
    return is(s, position, GCD__ITEM__KIND_REAL_BITS) ||
           (is(s, position, GCD__ITEM__KIND_SIZE) &&
            !expr_is_constant(arg_size(s, position, NULL)));
}

Value *arg_value(const CallSite *s, int position) {
    return s->values->at[single(s, position, GCD__ITEM__KIND_VALUE, "a tensor")->value];
}

Node *arg_tensor(const CallSite *s, int position) {
    return value_read(s->ir, arg_value(s, position));
}

Node *arg_optional(const CallSite *s, int position) {
    return given(s, position) ? arg_tensor(s, position) : NULL;
}

Node *arg_pinned(const CallSite *s, int position) {
    return ir_pin(s->ir, arg_tensor(s, position), arg_value(s, position)->layout.strides);
}

Nodes arg_tensors(const CallSite *s, int position, bool allow_none) {
    const Arg *arg = given(s, position);
    if (!arg || !arg->is_list || !arg->n_items)
        expected(s, position, "a list of tensors");
    Nodes nodes = {0};
    for (size_t i = 0; i < arg->n_items; i++) {
        const Item *item = arg->items[i];
        if (item->kind_case != GCD__ITEM__KIND_VALUE && (item->kind_case || !allow_none))
            expected(s, position, "a list of tensors");
        PUSH(s->ir->arena, nodes,
             item->kind_case ? value_read(s->ir, s->values->at[item->value]) : NULL);
    }
    return nodes;
}

static const Expr *size_of_item(const CallSite *s, int position, const Item *item) {
    if (item->kind_case == GCD__ITEM__KIND_SIZE)
        return ir_size_of(s->ir, item->size);
    if (item->kind_case != GCD__ITEM__KIND_INTEGER)
        expected(s, position, "made of integers");
    return ir_int(s->ir, item->integer);
}

const Expr *arg_size(const CallSite *s, int position, const Expr *otherwise) {
    const Arg *arg = given(s, position);
    if (arg ? arg->is_list : !otherwise)
        expected(s, position, "an integer");
    return arg ? size_of_item(s, position, arg->items[0]) : otherwise;
}

Dims arg_sizes(const CallSite *s, int position) {
    const Arg *arg = given(s, position);
    if (!arg)
        expected(s, position, "a list of integers");
    Dims sizes = {0};
    for (size_t i = 0; i < arg->n_items; i++)
        dims_push(&sizes, size_of_item(s, position, arg->items[i]));
    return sizes;
}

static int64_t constant(const CallSite *s, int position, const Expr *e) {
    if (!expr_is_constant(e))
        UNSUPPORTED(s, "argument %d is symbolic", position);
    return e->min;
}

int64_t arg_int(const CallSite *s, int position, int64_t otherwise) {
    return constant(s, position, arg_size(s, position, ir_int(s->ir, otherwise)));
}

double arg_real(const CallSite *s, int position, double otherwise) {
    if (!given(s, position))
        return otherwise;
    if (arg_is_symbolic(s, position))
        UNSUPPORTED(s, "argument %d is symbolic", position);
    if (is(s, position, GCD__ITEM__KIND_BOOLEAN))
        return arg_bool(s, position, false);
    if (is(s, position, GCD__ITEM__KIND_INTEGER) || is(s, position, GCD__ITEM__KIND_SIZE))
        return (double)arg_int(s, position, 0);
    return single(s, position, GCD__ITEM__KIND_REAL, "a number")->real;
}

bool arg_bool(const CallSite *s, int position, bool otherwise) {
    if (!given(s, position))
        return otherwise;
    return single(s, position, GCD__ITEM__KIND_BOOLEAN, "true or false")->boolean;
}

const char *arg_word(const CallSite *s, int position, const char *otherwise) {
    return given(s, position) ? single(s, position, GCD__ITEM__KIND_WORD, "a string")->word
                              : otherwise;
}

DType arg_dtype(const CallSite *s, int position, DType otherwise) {
    return given(s, position) ? (DType)single(s, position, GCD__ITEM__KIND_DTYPE, "a dtype")->dtype
                              : otherwise;
}

int site_wrap_dim(const CallSite *s, int64_t dim, int rank) {
    int count = rank ? rank : 1; /* a 0-dimensional tensor answers to 0 and -1 */
    if (dim < -count || dim >= count)
        INVALID(s, "dimension %" PRId64 " is out of range for a tensor of rank %d", dim, rank);
    return (int)(dim < 0 ? dim + count : dim);
}

int arg_dim(const CallSite *s, int position, int rank, int otherwise) {
    return site_wrap_dim(s, arg_int(s, position, otherwise), rank);
}

Axes arg_axes(const CallSite *s, int position, int rank) {
    Dims dims = given(s, position) ? arg_sizes(s, position) : (Dims){0};
    Axes axes = 0;
    for (int i = 0; i < dims.rank; i++) {
        int dim = site_wrap_dim(s, constant(s, position, dims.at[i]), rank);
        if (axes_have(axes, dim))
            INVALID(s, "dimension %d is named twice", dim);
        axes |= 1u << dim;
    }
    return (dims.rank ? axes : ~0u) & axes_all(rank);
}
