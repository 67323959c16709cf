/* What can follow a thin product in its kernel. A thread ends with two of the results, and which
 * two is free. So the work that follows may combine them: the halves of a head in a rotary
 * embedding, or a gate and what it gates. A member has an element for each result or for each pair.
 */
#include "daemon/compiler/fuse/body.h"

enum { USUAL_DISTANCE = 8, FARTHEST_NEAR = 128 };

static int64_t count_columns(const Node *product) {
    return product->sizes.at[2]->min;
}

static const Expr *position_of(const Pairs *pairs, int side) {
    return expr_add(expr_times(pairs->token, count_columns(pairs->product)), pairs->columns[side]);
}

/* If the columns are odd in number, the last pair has the same one twice. */
static Body *with_distance(const Fusion *f, Node *product, int64_t distance) {
    Ir *ir = f->ir;
    int64_t columns = count_columns(product);
    Pairs *p = NEW(ir->arena, Pairs);
    *p = (Pairs){product, distance, expr_variable(product->sizes.at[1], 0),
                 expr_variable(ir_int(ir, (columns + 1) / 2 / distance), 0),
                 expr_variable(ir_int(ir, distance), 0)};
    p->columns[0] = expr_add(expr_times(p->run, 2 * distance), p->offset);
    p->columns[1] = expr_min(expr_plus(p->columns[0], distance), ir_int(ir, columns - 1));
    Body *b = body_new(f, product);
    b->pairs = p;
    for (int side = 0; side < 2; side++)
        body_admit(b,
                   (Member){product, .address = position_of(p, side), .value = body_sum(b, side)});
    return b;
}

Body *pairs_new(const Fusion *f, Node *product) {
    return with_distance(f, product,
                         count_columns(product) % (2 * USUAL_DISTANCE) ? 1 : USUAL_DISTANCE);
}

static bool is_per_result(const Body *b, const Node *node) {
    return ir_numel(b->f->ir, node) == b->rows;
}

static bool is_per_pair(const Body *b, const Node *node) {
    return count_columns(b->pairs->product) % 2 == 0 &&
           expr_times(ir_numel(b->f->ir, node), 2) == b->rows;
}

static bool add(Body *b, Node *node) {
    const Pairs *p = b->pairs;
    if (is_per_result(b, node))
        return body_add_element(b, node, position_of(p, 0)) &&
               body_add_element(b, node, position_of(p, 1));
    const Expr *before = expr_times(p->token, count_columns(p->product) / 2);
    return body_add_element(b, node,
                            expr_add(expr_add(before, expr_times(p->run, p->distance)), p->offset));
}

/* A new body, since a node that fits on one side alone would leave a member behind. */
static Body *try_distance(const Body *old, Node *node, int64_t distance) {
    Body *b = with_distance(old->f, old->pairs->product, distance);
    const Node *last = b->pairs->product;
    EACH (member, old->members) {
        if (member->node != last && !add(b, member->node))
            return NULL;
        last = member->node;
    }
    return add(b, node) ? b : NULL;
}

Body *pairs_add(Body *old, Node *node) {
    if (needs_rows(old->f->ir, node) || !(is_per_result(old, node) || is_per_pair(old, node)))
        return NULL;
    int64_t columns = count_columns(old->pairs->product), half = columns % 2 ? 0 : columns / 2;
    Body *b = try_distance(old, node, old->pairs->distance);
    if (!b && half)
        b = try_distance(old, node, half);
    for (int64_t distance = FARTHEST_NEAR; !b && distance > 0; distance--)
        if (distance < half && half % distance == 0)
            b = try_distance(old, node, distance);
    return b;
}
