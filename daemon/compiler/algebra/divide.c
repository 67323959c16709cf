/* Division and remainder. Splitting a flat index into dimensions and flattening it again is most
 * of what a kernel's addresses are, and these rules are what makes the two cancel. */
#include "common/size.h"
#include "daemon/compiler/algebra/terms.h"

typedef struct {
    const Expr *quotient, *rest;
} Division;

static int64_t common_factor(int64_t a, int64_t b) {
    return b ? common_factor(b, b == -1 ? 0 : a % b) : a < 0 && a != INT64_MIN ? -a : a;
}

/* Sorts the atoms of `a` into those that `b` has too, and the others. */
static void sort_atoms(Algebra *algebra, const Product *a, const Product *b, const Product **shared,
                       const Product **others) {
    const Atom *both[MAX_DEGREE], *only[MAX_DEGREE];
    int n_both = 0, n_only = 0;
    for (int i = 0, j = 0; i < a->degree; i++) {
        while (j < b->degree && b->atoms[j]->id < a->atoms[i]->id)
            j++;
        if (j < b->degree && b->atoms[j] == a->atoms[i])
            both[n_both++] = b->atoms[j++];
        else
            only[n_only++] = a->atoms[i];
    }
    *shared = product_of(algebra, both, n_both);
    *others = product_of(algebra, only, n_only);
}

static Term common_term(Algebra *algebra, Term a, Term b) {
    const Product *shared, *others;
    sort_atoms(algebra, a.product, b.product, &shared, &others);
    return (Term){common_factor(a.factor, b.factor), shared};
}

/* NULL unless it leaves no remainder. */
static const Expr *divide_term(Algebra *algebra, Term a, Term b) {
    const Product *shared, *others;
    if (a.factor == INT64_MIN || a.factor % b.factor)
        return NULL;
    sort_atoms(algebra, a.product, b.product, &shared, &others);
    return shared == b.product ? expr_of_term(algebra, (Term){a.factor / b.factor, others}) : NULL;
}

/* a = quotient * b + rest, with as few terms in the rest as can be found. */
static Division take_multiples(const Expr *a, const Expr *b) {
    Division d = {expr_int(a->algebra, 0), a};
    for (int i = 0; i < d.rest->count; i++) {
        const Expr *part = divide_term(a->algebra, d.rest->terms[i], b->terms[0]);
        const Expr *rest = part ? expr_sub(d.rest, expr_mul(part, b)) : d.rest;
        if (rest->count < d.rest->count) {
            d = (Division){expr_add(d.quotient, part), rest};
            i = -1;
        }
    }
    return d;
}

/* Moves whole multiples of b from the rest to the quotient, if that leaves 0 <= rest < b. */
static bool settle(Division *d, const Expr *b) {
    const Expr *zero = expr_int(b->algebra, 0);
    int64_t guess = d->rest->min < 0 ? -1 : 0;
    if (expr_is_constant(b) && d->rest->min > INT32_MIN && d->rest->min < INT32_MAX)
        size_apply(GCD__SIZE_EXPR__OP__FLOOR_DIV, d->rest->min, b->min, &guess);
    const Expr *rest = expr_sub(d->rest, expr_times(b, guess));
    if (!expr_proves_le(zero, rest) || !expr_proves_lt(rest, b))
        return false;
    *d = (Division){expr_plus(d->quotient, guess), rest};
    return true;
}

/* Looks for a factor g of b such that a = g * quotient + rest with 0 <= rest < g. */
static const Expr *find_digit(const Expr *a, const Expr *b, Division *digits) {
    Term content = b->terms[0];
    for (int i = 1; i < b->count; i++)
        content = common_term(b->algebra, content, b->terms[i]);
    for (int i = 0; i < a->count; i++) {
        const Expr *g = expr_of_term(b->algebra, common_term(b->algebra, a->terms[i], content));
        if (expr_is(g, 1) || g->min <= 0 || !a->terms[i].product->degree)
            continue;
        *digits = take_multiples(a, g);
        if (settle(digits, g))
            return g;
    }
    return NULL;
}

static const Expr *exact_quotient(const Expr *a, const Expr *b) {
    Division d = take_multiples(a, b);
    return d.rest->count ? NULL : d.quotient;
}

/* The atom if e is one of that kind with a positive divisor. */
static const Atom *as_positive(const Expr *e, AtomKind kind) {
    const Atom *atom = expr_atom(e);
    return atom && atom->kind == kind && atom->b->min > 0 ? atom : NULL;
}

static const Expr *of_constants(Gcd__SizeExpr__Op op, const Expr *a, const Expr *b) {
    int64_t result;
    if (!size_apply(op, a->min, b->min, &result))
        arena_fail(a->algebra->arena, ERROR_INVALID, "a size overflows 64 bits");
    return expr_int(a->algebra, result);
}

const Expr *expr_div(const Expr *a, const Expr *b) {
    if (expr_is_constant(a) && expr_is_constant(b))
        return of_constants(GCD__SIZE_EXPR__OP__FLOOR_DIV, a, b);
    if (expr_is(b, 0) || expr_is(b, 1) || expr_is(b, -1))
        return expr_mul(a, b);
    if (b->min <= 0)
        return expr_of_operation(ATOM_DIV, a, b);

    Division d = take_multiples(a, b), digits;
    if (settle(&d, b))
        return d.quotient;
    const Atom *div = as_positive(d.rest, ATOM_DIV), *mod = as_positive(d.rest, ATOM_MOD);
    const Expr *g = find_digit(d.rest, b, &digits), *ratio = mod ? exact_quotient(mod->b, b) : NULL;
    const Expr *more = g       ? expr_div(digits.quotient, exact_quotient(b, g))
                       : div   ? expr_div(div->a, expr_mul(div->b, b))
                       : ratio ? expr_mod(expr_div(mod->a, b), ratio)
                               : expr_of_operation(ATOM_DIV, d.rest, b);
    return expr_add(d.quotient, more);
}

const Expr *expr_mod(const Expr *a, const Expr *b) {
    if (expr_is_constant(a) && expr_is_constant(b))
        return of_constants(GCD__SIZE_EXPR__OP__MOD, a, b);
    if (expr_is(b, 0) || expr_is(b, 1))
        return expr_int(a->algebra, 0);
    if (b->min <= 0)
        return expr_of_operation(ATOM_MOD, a, b);

    Division d = take_multiples(a, b), digits;
    if (settle(&d, b))
        return d.rest;
    const Expr *g = find_digit(d.rest, b, &digits);
    if (g)
        return expr_add(expr_mul(g, expr_mod(digits.quotient, exact_quotient(b, g))), digits.rest);
    const Atom *mod = as_positive(d.rest, ATOM_MOD);
    if (mod && exact_quotient(mod->b, b))
        return expr_mod(mod->a, b);
    return expr_of_operation(ATOM_MOD, d.rest, b);
}

const Expr *expr_over(const Expr *a, int64_t b) {
    return expr_div(a, expr_int(a->algebra, b));
}

const Expr *expr_ceil_div(const Expr *a, const Expr *b) {
    return expr_div(expr_plus(expr_add(a, b), -1), b);
}

/* e with `part` replaced, or NULL unless each of the part's terms is one of e's. */
static const Expr *replace(const Expr *e, const Expr *part, const Expr *replacement) {
    const Expr *rest = expr_sub(e, part);
    return rest->count == e->count - part->count ? expr_add(rest, replacement) : NULL;
}

/* Joins the term `scale * (x % c)` of e with the digit above it: x / c, or (x / c) % k. */
static const Expr *join_digit(const Expr *e, const Expr *scale, const Atom *low, const Expr *term) {
    const Expr *above = expr_div(low->a, low->b), *weight = expr_mul(scale, low->b);
    const Expr *joined =
        replace(e, expr_add(term, expr_mul(weight, above)), expr_mul(scale, low->a));
    for (int i = 0; !joined && i < e->count; i++) {
        const Product *product = e->terms[i].product;
        for (int k = 0; !joined && k < product->degree; k++) {
            const Atom *high = product->atoms[k];
            if (high->kind != ATOM_MOD || high->a != above || high->b->min <= 0)
                continue;
            joined = replace(e, expr_add(term, expr_mul(weight, expr_mod(above, high->b))),
                             expr_mul(scale, expr_mod(low->a, expr_mul(low->b, high->b))));
        }
    }
    return joined;
}

static const Expr *join_one(const Expr *e) {
    for (int i = 0; i < e->count; i++) {
        Term term = e->terms[i];
        for (int k = 0; k < term.product->degree; k++) {
            const Atom *atom = term.product->atoms[k];
            if (atom->kind != ATOM_MOD || atom->b->min <= 0)
                continue;
            const Expr *scale =
                divide_term(e->algebra, term, (Term){1, product_of(e->algebra, &atom, 1)});
            const Expr *joined =
                scale ? join_digit(e, scale, atom, expr_of_term(e->algebra, term)) : NULL;
            if (joined)
                return joined;
        }
    }
    return NULL;
}

const Expr *expr_rejoin(const Expr *e) {
    const Expr *joined = join_one(e);
    for (int rounds = 0; joined && rounds < MAX_TERMS; rounds++, joined = join_one(e))
        e = joined;
    return e;
}
