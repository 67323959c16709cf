#include "common/size.h"

#include <inttypes.h>

#include "common/dtype.h"

Size size_append(Arena *arena, SizeExpr ***table, size_t *count, Gcd__SizeExpr__Op op, int64_t a,
                 int64_t b) {
    SizeExpr *expr = MESSAGE(arena, size_expr);
    expr->op = op;
    expr->a = a;
    expr->b = b;
    APPEND(arena, *table, *count, expr);
    return -(Size)*count;
}

bool size_apply(Gcd__SizeExpr__Op op, int64_t a, int64_t b, int64_t *result) {
    switch (op) {
    case GCD__SIZE_EXPR__OP__ADD: return !__builtin_add_overflow(a, b, result);
    case GCD__SIZE_EXPR__OP__MUL: return !__builtin_mul_overflow(a, b, result);
    case GCD__SIZE_EXPR__OP__FLOOR_DIV:
        if (b == 0 || b == -1)
            return !__builtin_mul_overflow(a, b, result);
        *result = a / b - (a % b != 0 && (a < 0) != (b < 0));
        return true;
    case GCD__SIZE_EXPR__OP__MOD:
        *result = b == 0 || b == -1 ? 0 : a % b;
        *result += *result != 0 && (*result < 0) != (b < 0) ? b : 0;
        return true;
    case GCD__SIZE_EXPR__OP__MIN: *result = a < b ? a : b; return true;
    case GCD__SIZE_EXPR__OP__MAX: *result = a > b ? a : b; return true;
    default: return false;
    }
}

bool size_evaluate(SizeExpr *const *table, size_t count, const int64_t *symbols, int64_t *values) {
    for (size_t i = 0; i < count; i++) {
        const SizeExpr *e = table[i];
        if (e->op == GCD__SIZE_EXPR__OP__CONSTANT)
            values[i] = e->a;
        else if (e->op == GCD__SIZE_EXPR__OP__SYMBOL)
            values[i] = symbols[e->a];
        else if (!size_apply(e->op, size_value(e->a, values), size_value(e->b, values), &values[i]))
            return false;
    }
    return true;
}

static void print_nested(Text *text, SizeExpr *const *table, Size size, int outer_precedence) {
    static const struct {
        const char *open, *between;
        int precedence; /* 0 for a function call */
    } spellings[] = {
        [GCD__SIZE_EXPR__OP__ADD] = {"", " + ", 1},
        [GCD__SIZE_EXPR__OP__MUL] = {"", " * ", 2},
        [GCD__SIZE_EXPR__OP__FLOOR_DIV] = {"", " // ", 2},
        [GCD__SIZE_EXPR__OP__MOD] = {"", " % ", 2},
        [GCD__SIZE_EXPR__OP__MIN] = {"min", ", ", 0},
        [GCD__SIZE_EXPR__OP__MAX] = {"max", ", ", 0},
    };
    const SizeExpr *e = size_is_constant(size) ? NULL : table[size_entry(size)];
    if (!e || e->op == GCD__SIZE_EXPR__OP__CONSTANT || e->op == GCD__SIZE_EXPR__OP__SYMBOL) {
        text_add(text, "%s%" PRId64, e && e->op ? "s" : "", e ? e->a : size);
        return;
    }
    int precedence = spellings[e->op].precedence;
    bool bracket = !precedence || precedence < outer_precedence;
    text_add(text, "%s%s", spellings[e->op].open, bracket ? "(" : "");
    print_nested(text, table, e->a, precedence);
    text_put(text, spellings[e->op].between);
    print_nested(text, table, e->b, precedence + 1);
    text_put(text, bracket ? ")" : "");
}

void size_print(Text *text, SizeExpr *const *table, Size size) {
    print_nested(text, table, size, 0);
}

static void print_list(Text *text, SizeExpr *const *table, const Size *sizes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        text_separate(text, i);
        size_print(text, table, sizes[i]);
    }
}

void size_print_type(Text *text, SizeExpr *const *table, const Type *type) {
    text_add(text, "%s[", dtype_info((DType)type->dtype)->name);
    print_list(text, table, type->sizes, type->n_sizes);
    text_put(text, "]");
    if (type->n_strides) {
        text_put(text, "{");
        print_list(text, table, type->strides, type->n_strides);
        text_put(text, "}");
    }
    if (type->offset) {
        text_put(text, "+");
        size_print(text, table, type->offset);
    }
}
