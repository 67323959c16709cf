/* Integer expressions for sizes and indices: polynomials over atoms, in a canonical form.
 *
 * Expressions are interned, so equal forms are equal pointers. Unequal pointers may still be equal
 * numbers: every question here is answered "proved" or "not proved". Division rounds down, the
 * remainder has the divisor's sign, and both give 0 for a divisor of 0, so each rewrite holds for
 * negative values too. */
#pragma once

#include "common/table.h"
#include "common/text.h"

typedef struct Expr Expr;

enum { RECENT_INTEGERS = 251 };

typedef struct {
    Arena *arena;
    Table exprs, products, atoms;
    const struct Expr *recent[RECENT_INTEGERS]; /* by their remainders; most sizes are among them */
    int atom_count;
} Algebra;

typedef enum { ATOM_SYMBOL, ATOM_VARIABLE, ATOM_DIV, ATOM_MOD, ATOM_MIN, ATOM_MAX } AtomKind;

/* What an expression depends on. Bits from USES_CALLER up mean what the maker of a variable likes.
 */
enum { USES_SYMBOL = 1, USES_VARIABLE = 2, USES_CALLER = 4 };

typedef struct {
    AtomKind kind;
    int id, symbol;
    const Expr *a, *b;
    const Expr *limit; /* the largest value, in symbols alone; NULL if only `max` is known */
    int64_t min, max;
    unsigned uses;
} Atom;

typedef struct {
    int degree;
    const Atom *atoms[]; /* ordered by id */
} Product;

typedef struct {
    int64_t factor;
    const Product *product;
} Term;

struct Expr {
    Algebra *algebra;
    int64_t min, max; /* INT64_MIN and INT64_MAX stand for no bound */
    unsigned uses;
    int count;
    Term terms[]; /* the constant comes last */
};

const Expr *expr_int(Algebra *algebra, int64_t value);
const Expr *expr_symbol(Algebra *algebra, int number, int64_t min, int64_t max);
/* A new variable that runs over 0 .. extent - 1. It is the constant 0 if that is its only value. */
const Expr *expr_variable(const Expr *extent, unsigned uses);

const Expr *expr_add(const Expr *a, const Expr *b);
const Expr *expr_sub(const Expr *a, const Expr *b);
const Expr *expr_mul(const Expr *a, const Expr *b);
const Expr *expr_plus(const Expr *a, int64_t b);
const Expr *expr_times(const Expr *a, int64_t b);
const Expr *expr_min(const Expr *a, const Expr *b);
const Expr *expr_max(const Expr *a, const Expr *b);
const Expr *expr_div(const Expr *a, const Expr *b);
const Expr *expr_mod(const Expr *a, const Expr *b);
const Expr *expr_over(const Expr *a, int64_t b);
/* Rounds up; b is positive. */
const Expr *expr_ceil_div(const Expr *a, const Expr *b);
/* Undoes the splitting of an index: c * (x / c) + x % c becomes x. */
const Expr *expr_rejoin(const Expr *e);

static inline bool expr_is_constant(const Expr *e) {
    return !e->uses;
}

static inline bool expr_is(const Expr *e, int64_t value) {
    return !e->uses && e->min == value;
}

/* The atom, if the expression is nothing else. */
const Atom *expr_atom(const Expr *e);
bool expr_proves_le(const Expr *a, const Expr *b);
bool expr_proves_lt(const Expr *a, const Expr *b);
bool expr_is_multiple(const Expr *e, int64_t of);
/* A likely value of a size, for choices that cannot change a result. */
int64_t expr_hint(const Expr *e);

typedef struct {
    void (*atom)(Text *text, const Atom *atom, void *context);
    void *context;
    void (*number)(Text *text, uint64_t magnitude); /* NULL for plain digits */
} ExprPrinter;

/* Prints a sum of products. */
void expr_print_with(Text *text, const Expr *e, const ExprPrinter *printer);
char *expr_text(const Expr *e);
