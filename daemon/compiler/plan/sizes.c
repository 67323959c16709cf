/* From the compiler's expressions to those of a plan's table. */
#include "daemon/compiler/plan/sizes.h"

static Size operation(SizeTable *t, Gcd__SizeExpr__Op op, int64_t a, int64_t b) {
    const int64_t key[] = {op, a, b};
    Size **known = (Size **)table_slot(t->arena, &t->known, key, sizeof key);
    if (!*known) {
        Size size = size_append(t->arena, &t->plan->exprs, &t->plan->n_exprs, op, a, b);
        *known = arena_copy(t->arena, &size, sizeof size);
    }
    return **known;
}

static Size size_of_atom(SizeTable *t, const Atom *atom) {
    static const Gcd__SizeExpr__Op ops[] = {[ATOM_DIV] = GCD__SIZE_EXPR__OP__FLOOR_DIV,
                                            [ATOM_MOD] = GCD__SIZE_EXPR__OP__MOD,
                                            [ATOM_MIN] = GCD__SIZE_EXPR__OP__MIN,
                                            [ATOM_MAX] = GCD__SIZE_EXPR__OP__MAX};
    if (atom->kind == ATOM_SYMBOL)
        return operation(t, GCD__SIZE_EXPR__OP__SYMBOL, atom->symbol, 0);
    Size a = size_of(t, atom->a);
    return operation(t, ops[atom->kind], a, size_of(t, atom->b));
}

Size size_of(SizeTable *t, const Expr *e) {
    Size sum = 0;
    for (int i = 0; i < e->count; i++) {
        int64_t factor = e->terms[i].factor;
        Size term = factor >= 0 ? factor : operation(t, GCD__SIZE_EXPR__OP__CONSTANT, factor, 0);
        for (int k = 0; k < e->terms[i].product->degree; k++) {
            Size atom = size_of_atom(t, e->terms[i].product->atoms[k]);
            term = term == 1 ? atom : operation(t, GCD__SIZE_EXPR__OP__MUL, term, atom);
        }
        sum = i ? operation(t, GCD__SIZE_EXPR__OP__ADD, sum, term) : term;
    }
    return sum;
}

Type *size_type_of(SizeTable *t, DType dtype, const Dims *sizes, const Dims *strides,
                   const Expr *offset) {
    if (!dtype)
        return NULL;
    Type *type = MESSAGE(t->arena, type);
    type->dtype = (Gcd__DType)dtype;
    type->offset = size_of(t, offset);
    for (int d = 0; d < sizes->rank; d++) {
        ADD(t->arena, type, sizes, size_of(t, sizes->at[d]));
        ADD(t->arena, type, strides, size_of(t, strides->at[d]));
    }
    return type;
}
