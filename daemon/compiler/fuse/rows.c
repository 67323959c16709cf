/* What the indices of a body with no loop show of rows among its elements. */
#include "daemon/compiler/fuse/body.h"

const Expr *body_divisor_in(const Body *body, const Atom *atom, AtomKind kind) {
    bool matches = atom && atom->kind == kind && atom->a == body->row;
    return matches && !(atom->b->uses & USES_VARIABLE) ? atom->b : NULL;
}

/* The length of the rows along whose number the address advances by 1. */
static const Expr *find_transposed(const Body *body, const Expr *address) {
    for (int i = 0; i < address->count; i++) {
        const Term *term = &address->terms[i];
        const Atom *atom =
            term->factor == 1 && term->product->degree == 1 ? term->product->atoms[0] : NULL;
        const Expr *length = body_divisor_in(
            body, atom && atom->kind == ATOM_MOD ? expr_atom(atom->a) : atom, ATOM_DIV);
        if (length)
            return length;
    }
    return NULL;
}

const Expr *body_find_transposed(const Body *body) {
    EACH (scalar, body->scalars) {
        bool is_large =
            scalar->kind == SCALAR_LOAD &&
            expr_hint(ir_numel(body->f->ir, scalar->source)) >= expr_hint(body->rows) / 4;
        const Expr *length = is_large ? find_transposed(body, scalar->index) : NULL;
        if (length)
            return length;
    }
    EACH (member, body->members)
        if (body->f->of[member->node->id].is_crosswise)
            return find_transposed(body, member->address);
    return NULL;
}
