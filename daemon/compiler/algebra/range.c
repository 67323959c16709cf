/* Bounds of expressions, as numbers and in terms of symbols, and the proofs that rest on them. */
#include "common/size.h"
#include "daemon/compiler/algebra/terms.h"

/* What an unknown size is taken to be. Few tensors are long in several unknown dimensions. */
enum { LIKELY_SIZE = 1024, LIKELY_FURTHER_SIZE = 8 };

static bool is_unbounded(int64_t value) {
    return value == INT64_MIN || value == INT64_MAX;
}

static int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static int64_t saturating_mul(int64_t a, int64_t b) {
    int64_t product;
    if (a && b && (is_unbounded(a) || is_unbounded(b) || __builtin_mul_overflow(a, b, &product)))
        return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
    return a * b;
}

/* `none` is the value that stands for no bound on this side. */
static int64_t add_bounds(int64_t a, int64_t b, int64_t none) {
    int64_t sum;
    return a == none || b == none || __builtin_add_overflow(a, b, &sum) ? none : sum;
}

void range_of_expr(Expr *e) {
    for (int i = 0; i < e->count; i++) {
        const Product *product = e->terms[i].product;
        int64_t min = e->terms[i].factor, max = min;
        for (int k = 0; k < product->degree; k++) {
            const Atom *atom = product->atoms[k];
            int64_t a = saturating_mul(min, atom->min), b = saturating_mul(min, atom->max);
            int64_t c = saturating_mul(max, atom->min), d = saturating_mul(max, atom->max);
            min = smaller(smaller(a, b), smaller(c, d));
            max = larger(larger(a, b), larger(c, d));
            e->uses |= atom->uses;
        }
        e->min = add_bounds(e->min, min, INT64_MIN);
        e->max = add_bounds(e->max, max, INT64_MAX);
    }
}

static int64_t divide_bound(int64_t a, int64_t b) {
    int64_t quotient = a;
    if (!is_unbounded(a))
        size_apply(GCD__SIZE_EXPR__OP__FLOOR_DIV, a, b, &quotient);
    return quotient;
}

void range_of_operation(Atom *atom) {
    const Expr *a = atom->a, *b = atom->b;
    bool varies = atom->uses & USES_VARIABLE, fixed_divisor = !(b->uses & USES_VARIABLE);
    atom->min = INT64_MIN;
    atom->max = INT64_MAX;
    if (atom->kind == ATOM_MIN || atom->kind == ATOM_MAX) {
        int64_t (*pick)(int64_t, int64_t) = atom->kind == ATOM_MIN ? smaller : larger;
        atom->min = pick(a->min, b->min);
        atom->max = pick(a->max, b->max);
    } else if (atom->kind == ATOM_MOD && b->min >= 0) {
        atom->min = 0;
        atom->max = b->max == INT64_MAX ? INT64_MAX : larger(b->max - 1, 0);
        atom->limit = varies && fixed_divisor && b->min > 0 ? expr_plus(b, -1) : NULL;
    } else if (atom->kind == ATOM_DIV && b->min > 0) {
        atom->min = divide_bound(a->min, a->min < 0 ? b->min : b->max);
        atom->max = divide_bound(a->max, a->max < 0 ? b->max : b->min);
        const Expr *limit = varies && fixed_divisor ? range_bound(a, true) : NULL;
        atom->limit = limit ? expr_div(limit, b) : NULL;
    } else if (atom->kind == ATOM_DIV && a->min >= 0 && b->min == 0) {
        atom->min = 0;
        atom->max = a->max;
    }
}

static const Expr *of_atom(Algebra *algebra, const Atom *atom) {
    return expr_of_term(algebra, (Term){1, product_of(algebra, &atom, 1)});
}

static const Expr *bound_of_term(Algebra *algebra, Term term, bool upper) {
    const Expr *bound = expr_int(algebra, term.factor);
    bool all_nonnegative = true, varies = false, largest = upper == (term.factor > 0);
    for (int k = 0; k < term.product->degree; k++) {
        const Atom *atom = term.product->atoms[k];
        int64_t end = largest ? atom->max : atom->min;
        all_nonnegative &= atom->min >= 0;
        varies |= atom->uses & USES_VARIABLE;
        if (!(atom->uses & USES_VARIABLE))
            bound = expr_mul(bound, of_atom(algebra, atom));
        else if (largest && atom->limit)
            bound = expr_mul(bound, atom->limit);
        else if (end > INT32_MIN && end < INT32_MAX)
            bound = expr_times(bound, end);
        else
            return NULL;
    }
    return !varies || all_nonnegative || term.product->degree == 1 ? bound : NULL;
}

const Expr *range_bound(const Expr *e, bool upper) {
    const Expr *sum = expr_int(e->algebra, 0);
    for (int i = 0; i < e->count; i++) {
        const Expr *bound = bound_of_term(e->algebra, e->terms[i], upper);
        if (!bound)
            return NULL;
        sum = expr_add(sum, bound);
    }
    return sum;
}

/* Writes each atom as its least value plus an excess. The expression cannot be negative if no
 * coefficient of the result is. */
static bool grows_from_nonnegative(const Expr *e) {
    const Expr *sum = expr_int(e->algebra, 0);
    for (int i = 0; i < e->count; i++) {
        const Expr *part = expr_int(e->algebra, e->terms[i].factor);
        for (int k = 0; k < e->terms[i].product->degree; k++) {
            const Atom *atom = e->terms[i].product->atoms[k];
            if (atom->min <= INT32_MIN || atom->min >= INT32_MAX)
                return false;
            part = expr_mul(part, expr_plus(of_atom(e->algebra, atom), atom->min));
        }
        sum = expr_add(sum, part);
    }
    for (int i = 0; i < sum->count; i++)
        if (sum->terms[i].factor < 0)
            return false;
    return true;
}

bool expr_proves_le(const Expr *a, const Expr *b) {
    if (a == b || (a->max <= b->min && !is_unbounded(a->max)))
        return true;
    if (expr_is_constant(a) && expr_is_constant(b))
        return a->min <= b->min;
    const Expr *gap = expr_sub(b, a);
    if (gap->min >= 0 || gap->max < 0)
        return gap->min >= 0;
    const Expr *least = range_bound(gap, false);
    return least && (least->min >= 0 || grows_from_nonnegative(least));
}

bool expr_proves_lt(const Expr *a, const Expr *b) {
    return expr_proves_le(expr_plus(a, 1), b);
}

static int64_t hint_of_atom(const Atom *atom) {
    static const Gcd__SizeExpr__Op ops[] = {[ATOM_DIV] = GCD__SIZE_EXPR__OP__FLOOR_DIV,
                                            [ATOM_MOD] = GCD__SIZE_EXPR__OP__MOD,
                                            [ATOM_MIN] = GCD__SIZE_EXPR__OP__MIN,
                                            [ATOM_MAX] = GCD__SIZE_EXPR__OP__MAX};
    int64_t hint = LIKELY_SIZE;
    if (atom->a)
        size_apply(ops[atom->kind], expr_hint(atom->a), expr_hint(atom->b), &hint);
    return smaller(larger(hint, atom->min), atom->max);
}

int64_t expr_hint(const Expr *e) {
    int64_t sum = 0;
    for (int i = 0; i < e->count; i++) {
        int64_t term = e->terms[i].factor, largest = 1;
        for (int k = 0; k < e->terms[i].product->degree; k++) {
            int64_t hint = hint_of_atom(e->terms[i].product->atoms[k]);
            term = saturating_mul(term, smaller(smaller(hint, largest), LIKELY_FURTHER_SIZE));
            largest = larger(largest, hint);
        }
        term = saturating_mul(term, largest);
        sum = add_bounds(sum, term, INT64_MAX);
    }
    return sum;
}
