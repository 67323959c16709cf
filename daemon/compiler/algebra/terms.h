/* What the files of the algebra share. */
#pragma once

#include "daemon/compiler/algebra/expr.h"

enum { MAX_DEGREE = 32, MAX_TERMS = 256 };

const Product *product_of(Algebra *algebra, const Atom *const *atoms, int degree);
const Expr *expr_of_term(Algebra *algebra, Term term);
/* Interns an atom over two operands, and works out its range. */
const Expr *expr_of_operation(AtomKind kind, const Expr *a, const Expr *b);

void range_of_expr(Expr *e);
void range_of_operation(Atom *atom);
/* A bound in symbols alone, or NULL. */
const Expr *range_bound(const Expr *e, bool upper);
