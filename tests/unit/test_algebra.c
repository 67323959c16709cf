/* Random expressions are built twice, as numbers and through the algebra, whose simplifications,
 * ranges and proofs must then hold for those numbers. */
#include "tests/unit/unit.h"

#include "common/size.h"
#include "daemon/compiler/ir/dims.h"

enum { LEAVES = 5 };

typedef struct {
    const Expr *expr;
    int64_t value;
} Known;

typedef struct {
    Algebra algebra;
    uint64_t seed;
    Known leaves[LEAVES];
} World;

static int64_t below(World *w, int64_t count) {
    w->seed = w->seed * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)(w->seed >> 33) % count;
}

static int64_t evaluate(const World *w, const Expr *e);

static int64_t evaluate_atom(const World *w, const Atom *atom) {
    for (int i = 0; i < LEAVES; i++)
        if (expr_atom(w->leaves[i].expr) == atom)
            return w->leaves[i].value;
    int64_t value = 0;
    size_apply((Gcd__SizeExpr__Op)(GCD__SIZE_EXPR__OP__FLOOR_DIV + atom->kind - ATOM_DIV),
               evaluate(w, atom->a), evaluate(w, atom->b), &value);
    assert_true(atom->min <= value && value <= atom->max);
    assert_true(!atom->limit || value <= evaluate(w, atom->limit));
    return value;
}

static int64_t evaluate(const World *w, const Expr *e) {
    int64_t sum = 0;
    for (int i = 0; i < e->count; i++) {
        int64_t term = e->terms[i].factor;
        for (int k = 0; k < e->terms[i].product->degree; k++)
            term *= evaluate_atom(w, e->terms[i].product->atoms[k]);
        sum += term;
    }
    assert_true(e->min <= sum && sum <= e->max);
    return sum;
}

static Known random_expr(World *w, int depth) {
    static const int64_t constants[] = {-3, -1, 0, 1, 2, 3, 4, 6, 8, 12, 24};
    static const Expr *(*const builders[])(const Expr *, const Expr *) = {
        expr_add, expr_mul, expr_div, expr_mod, expr_min, expr_max};
    static const int mix[] = {0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 5};
    if (depth == 0 && below(w, 2))
        return w->leaves[below(w, LEAVES)];
    if (depth == 0) {
        int64_t value = constants[below(w, COUNT_OF(constants))];
        return (Known){expr_int(&w->algebra, value), value};
    }
    int op = mix[below(w, COUNT_OF(mix))];
    Known a = random_expr(w, depth - 1), b = random_expr(w, (int)below(w, op ? 2 : depth)), result;
    result.expr = expr_rejoin(builders[op](a.expr, b.expr));
    size_apply((Gcd__SizeExpr__Op)(GCD__SIZE_EXPR__OP__ADD + op), a.value, b.value, &result.value);
    assert_int_equal(evaluate(w, result.expr), result.value);
    assert_true(!expr_proves_le(a.expr, b.expr) || a.value <= b.value);
    return result;
}

ARENA_TEST(simplifications_keep_values) {
    for (uint64_t seed = 0; seed < 4000; seed++) {
        World w = {{arena}, seed};
        Known n = w.leaves[0] = (Known){expr_symbol(&w.algebra, 0, 1, INT64_MAX), 1 + below(&w, 6)};
        w.leaves[1] = (Known){expr_symbol(&w.algebra, 1, -4, 9), below(&w, 14) - 4};
        w.leaves[2] = (Known){expr_variable(expr_int(&w.algebra, 4), 0), below(&w, 4)};
        w.leaves[3] = (Known){expr_variable(n.expr, 0), below(&w, n.value)};
        w.leaves[4] = (Known){expr_variable(expr_times(n.expr, 6), 0), below(&w, 6 * n.value)};
        for (int i = 0; i < 4; i++)
            random_expr(&w, 4);
    }
}

ARENA_TEST(splitting_and_flattening_cancel) {
    Algebra algebra = {arena};
    const Expr *n = expr_symbol(&algebra, 0, 2, INT64_MAX), *eight = expr_int(&algebra, 8);
    Dims sizes = DIMS(n, expr_int(&algebra, 3), expr_plus(n, 1), expr_int(&algebra, 16)), index;
    const Expr *thread = expr_variable(expr_over(dims_product(&algebra, &sizes), 8), 0);
    const Expr *flat = expr_add(expr_mul(thread, eight), expr_variable(eight, USES_CALLER));
    Order order = {{1, 0, 2, 3}};
    Dims strides = dims_dense(&sizes, order);
    index_split(&index, flat, &sizes, order, ~0u);
    assert_ptr_equal(index_flatten(&algebra, &index, &strides), flat);
    for (int d = 0; d < 3; d++)
        assert_false(index.at[d]->uses & USES_CALLER);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(simplifications_keep_values),
                                       cmocka_unit_test(splitting_and_flattening_cancel)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
