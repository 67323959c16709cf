/* Polynomials: interning, sums, products and printing. */
#include <inttypes.h>
#include <string.h>

#include "daemon/compiler/algebra/terms.h"

static noreturn void too_large(Algebra *algebra) {
    arena_fail(algebra->arena, ERROR_UNSUPPORTED, "a size or an index is too large to work with");
}

const Product *product_of(Algebra *algebra, const Atom *const *atoms, int degree) {
    size_t bytes = (size_t)degree * sizeof(const Atom *);
    void **slot =
        table_slot(algebra->arena, &algebra->products, degree ? (void *)atoms : "", bytes);
    if (!*slot) {
        Product *product = *slot = arena_alloc(algebra->arena, 1, sizeof *product + bytes);
        product->degree = degree;
        for (int i = 0; i < degree; i++)
            product->atoms[i] = atoms[i];
    }
    return *slot;
}

static const Expr *intern(Algebra *algebra, const Term *terms, int count) {
    size_t bytes = (size_t)count * sizeof *terms;
    void **slot = table_slot(algebra->arena, &algebra->exprs, terms, bytes);
    if (!*slot) {
        Expr *e = *slot = arena_alloc(algebra->arena, 1, sizeof *e + bytes);
        e->algebra = algebra;
        e->count = count;
        memcpy(e->terms, terms, bytes);
        range_of_expr(e);
    }
    return *slot;
}

const Expr *expr_of_term(Algebra *algebra, Term term) {
    return term.product->degree ? intern(algebra, &term, term.factor != 0)
                                : expr_int(algebra, term.factor);
}

const Expr *expr_int(Algebra *algebra, int64_t value) {
    const Expr **recent = &algebra->recent[(uint64_t)value % RECENT_INTEGERS];
    if (!*recent || (*recent)->min != value)
        *recent = intern(algebra, &(Term){value, product_of(algebra, NULL, 0)}, value != 0);
    return *recent;
}

static const Expr *of_new_atom(Algebra *algebra, Atom atom) {
    if (atom.min == atom.max)
        return expr_int(algebra, atom.min);
    atom.id = algebra->atom_count++;
    const Atom *kept = arena_copy(algebra->arena, &atom, sizeof atom);
    return expr_of_term(algebra, (Term){1, product_of(algebra, &kept, 1)});
}

const Expr *expr_symbol(Algebra *algebra, int number, int64_t min, int64_t max) {
    Atom atom = {ATOM_SYMBOL, .symbol = number, .min = min, .max = max, .uses = USES_SYMBOL};
    return of_new_atom(algebra, atom);
}

const Expr *expr_variable(const Expr *extent, unsigned uses) {
    const Expr *last = expr_plus(extent, -1);
    Atom atom = {ATOM_VARIABLE, .limit = last, .max = last->max > 0 ? last->max : 0,
                 .uses = uses | USES_VARIABLE | (extent->uses & USES_SYMBOL)};
    return of_new_atom(extent->algebra, atom);
}

const Expr *expr_of_operation(AtomKind kind, const Expr *a, const Expr *b) {
    Algebra *algebra = a->algebra;
    const uintptr_t key[] = {kind, (uintptr_t)a, (uintptr_t)b};
    void **slot = table_slot(algebra->arena, &algebra->atoms, key, sizeof key);
    if (!*slot) {
        Atom atom = {kind, .a = a, .b = b, .uses = a->uses | b->uses};
        range_of_operation(&atom);
        *slot = (void *)of_new_atom(algebra, atom);
    }
    return *slot;
}

/* A lexicographic order in which a product comes before its prefixes. */
static int compare(const Product *a, const Product *b) {
    for (int i = 0; i < a->degree && i < b->degree; i++)
        if (a->atoms[i] != b->atoms[i])
            return a->atoms[i]->id - b->atoms[i]->id;
    return b->degree - a->degree;
}

const Expr *expr_add(const Expr *a, const Expr *b) {
    if (!a->count || !b->count)
        return a->count ? a : b;
    Term terms[2 * MAX_TERMS];
    int count = 0;
    for (int i = 0, j = 0; i < a->count || j < b->count;) {
        int order = i == a->count   ? 1
                    : j == b->count ? -1
                                    : compare(a->terms[i].product, b->terms[j].product);
        Term term = order <= 0 ? a->terms[i++] : b->terms[j++];
        if (!order && __builtin_add_overflow(term.factor, b->terms[j++].factor, &term.factor))
            too_large(a->algebra);
        if (term.factor)
            terms[count++] = term;
    }
    if (count > MAX_TERMS)
        too_large(a->algebra);
    return intern(a->algebra, terms, count);
}

static Term multiply(Algebra *algebra, Term a, Term b) {
    const Product *ir = a.product, *q = b.product;
    Term term = {.product = ir->degree ? ir : q};
    if (__builtin_mul_overflow(a.factor, b.factor, &term.factor) ||
        ir->degree + q->degree > MAX_DEGREE)
        too_large(algebra);
    if (ir->degree && q->degree) {
        const Atom *atoms[MAX_DEGREE];
        for (int i = 0, j = 0, k = 0; k < ir->degree + q->degree; k++) {
            bool from_p = j == q->degree || (i < ir->degree && ir->atoms[i]->id < q->atoms[j]->id);
            atoms[k] = from_p ? ir->atoms[i++] : q->atoms[j++];
        }
        term.product = product_of(algebra, atoms, ir->degree + q->degree);
    }
    return term;
}

const Expr *expr_mul(const Expr *a, const Expr *b) {
    if (expr_is(a, 1) || !b->count)
        return b;
    if (expr_is(b, 1) || !a->count)
        return a;
    const Expr *sum = NULL;
    for (int i = 0; i < a->count; i++) {
        for (int j = 0; j < b->count; j++) {
            Term term = multiply(a->algebra, a->terms[i], b->terms[j]);
            const Expr *part = expr_of_term(a->algebra, term);
            sum = sum ? expr_add(sum, part) : part;
        }
    }
    return sum;
}

const Expr *expr_plus(const Expr *a, int64_t b) {
    return expr_add(a, expr_int(a->algebra, b));
}

const Expr *expr_times(const Expr *a, int64_t b) {
    return expr_mul(a, expr_int(a->algebra, b));
}

const Expr *expr_sub(const Expr *a, const Expr *b) {
    return expr_add(a, expr_times(b, -1));
}

const Expr *expr_min(const Expr *a, const Expr *b) {
    return expr_proves_le(a, b) ? a : expr_proves_le(b, a) ? b : expr_of_operation(ATOM_MIN, a, b);
}

const Expr *expr_max(const Expr *a, const Expr *b) {
    return expr_proves_le(a, b) ? b : expr_proves_le(b, a) ? a : expr_of_operation(ATOM_MAX, a, b);
}

const Atom *expr_atom(const Expr *e) {
    bool bare = e->count == 1 && e->terms[0].factor == 1 && e->terms[0].product->degree == 1;
    return bare ? e->terms[0].product->atoms[0] : NULL;
}

bool expr_is_multiple(const Expr *e, int64_t of) {
    for (int i = 0; i < e->count; i++)
        if (e->terms[i].factor % of)
            return false;
    return true;
}

void expr_print_with(Text *text, const Expr *e, const ExprPrinter *printer) {
    text_put(text, e->count ? "" : "0");
    for (int i = 0; i < e->count; i++) {
        const Term *term = &e->terms[i];
        uint64_t magnitude = term->factor < 0 ? 0 - (uint64_t)term->factor : (uint64_t)term->factor;
        text_put(text, term->factor < 0 ? (i ? " - " : "-") : (i ? " + " : ""));
        bool bare = magnitude == 1 && term->product->degree;
        if (!bare && printer->number)
            printer->number(text, magnitude);
        else if (!bare)
            text_add(text, "%" PRIu64, magnitude);
        for (int k = 0; k < term->product->degree; k++) {
            text_put(text, k || !bare ? " * " : "");
            printer->atom(text, term->product->atoms[k], printer->context);
        }
    }
}

static void print_for_people(Text *text, const Atom *atom, void *context) {
    static const char *const names[] = {
        [ATOM_DIV] = "div", [ATOM_MOD] = "mod", [ATOM_MIN] = "min", [ATOM_MAX] = "max"};
    (void)context;
    if (atom->kind == ATOM_SYMBOL)
        text_add(text, "s%d", atom->symbol);
    else if (atom->kind == ATOM_VARIABLE)
        text_add(text, "i%d", atom->id);
    else
        text_add(text, "%s(%s, %s)", names[atom->kind], expr_text(atom->a), expr_text(atom->b));
}

char *expr_text(const Expr *e) {
    Text text = text_new(e->algebra->arena);
    expr_print_with(&text, e, &(ExprPrinter){print_for_people, NULL});
    return text.data;
}
