/* Turns what a graph does to real scores into a formula. */
#include <math.h>

#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/ir/formula.h"
#include "daemon/compiler/ir/known.h"

enum { MOST_NODES = 200 };

bool flash_is_elementwise(const Node *node) {
    if (node->op != OP_VIEW)
        return ir_class(node) == CLASS_POINTWISE || node->op == OP_RESHAPE ||
               node->op == OP_DETACH || (node->op == OP_DERIVED && !node->with.backward);
    const Dims *from = &node->operands[0]->sizes;
    const Map *map = node->with.map;
    int d = 0;
    for (int k = 0; k < node->sizes.rank; k++) {
        if (expr_is(node->sizes.at[k], 1))
            continue;
        while (d < from->rank && expr_is(from->at[d], 1))
            d++;
        if (d == from->rank || map->axis[k] != d || !expr_is(map->step.at[k], 1) ||
            node->sizes.at[k] != from->at[d++])
            return false;
    }
    while (d < from->rank && expr_is(from->at[d], 1))
        d++;
    return d == from->rank;
}

static Node *search(Node *x, bool (*accepts)(const Node *node), int *budget) {
    if (accepts(x))
        return x;
    Node *found = NULL;
    for (int i = 0; !found && i < x->count && flash_is_elementwise(x) && (*budget)-- > 0; i++)
        found = search(x->operands[i], accepts, budget);
    return found;
}

Node *flash_find_product(Node *x, bool (*accepts)(const Node *node)) {
    return search(x, accepts, &(int){MOST_NODES * 4});
}

typedef struct {
    Ir *ir;
    Flash *flash;
    const Node *product;
    Dims sizes;
    const bool *is_active; /* by id */
    bool *depends;         /* by id, counted from the product's */
    Node **twins;          /* likewise */
    Nodes made;
    bool has_failed;
} Translation;

static bool depends(const Translation *t, const Node *node) {
    return node->id >= t->product->id && t->depends[node->id - t->product->id];
}

static Node *translate_other(Translation *t, Node *node) {
    Ir *ir = t->ir;
    bool is_learned = t->is_active[node->id];
    t->has_failed |= is_learned ? !t->flash->may_learn || !dims_equal(&node->sizes, &t->sizes)
                                : ir_numel(ir, node) != dims_product(ir->algebra, &t->sizes);
    if (t->has_failed)
        return node;
    node = is_learned ? flash_lift_learned(ir, t->flash, node, t->is_active)
                      : ir_reshape(ir, node, t->sizes);
    return ir_widen(ir, node);
}

/* A formula rounds to no float under 32 bits. */
static Node *translate(Translation *t, Node *node, int depth) {
    Ir *ir = t->ir;
    if (!depends(t, node))
        return translate_other(t, node);
    Node **twin = &t->twins[node->id - t->product->id];
    if (*twin)
        return *twin;
    t->has_failed |= !flash_is_elementwise(node) || dtype_is_float8(node->dtype) ||
                     depth > MOST_NODES || t->made.count > MOST_NODES;
    Node **operands = NEW_ARRAY(ir->arena, Node *, (size_t)node->count);
    for (int i = 0; i < node->count && !t->has_failed; i++)
        operands[i] = translate(t, node->operands[i], depth + 1);
    if (t->has_failed)
        return node;
    DType dtype = dtype_widened(node->dtype);
    if (ir_class(node) == CLASS_VIEW || (node->op == OP_CAST && operands[0]->dtype == dtype))
        return *twin = operands[0];
    PUSH(ir->arena, t->made,
         *twin = ir_add(ir, (Node){node->op, dtype, t->sizes, node->count, operands, node->with}));
    return *twin;
}

/* What the node multiplies the score by, or 0. */
static double factor_of(Ir *ir, const Node *node, const Node *score) {
    bool is_first = node->operands[0] == score;
    if (node->op != OP_MUL && !(node->op == OP_DIV && is_first))
        return 0;
    Dims index = known_any_index(node);
    Known other = known_at(ir, node->operands[is_first], &index);
    double factor = !known_is_constant(other) ? 0 : node->op == OP_MUL ? other.yes : 1 / other.yes;
    return factor > 0x1p-30 && factor < 0x1p30 ? factor : 0;
}

/* While the score's one reader is such a product, that becomes the score. */
static double take_out_scale(const Translation *t, const Node *score) {
    Node *reader = NULL;
    int reads = 0;
    EACH (node, t->made)
        for (int i = 0; i < node->count; i++)
            if (node->operands[i] == score)
                reader = node, reads++;
    double factor = reads == 1 ? factor_of(t->ir, reader, score) : 0;
    if (!reader || !factor)
        return 1;
    reader->op = OP_SCORE;
    reader->count = 0;
    reader->with = score->with;
    return factor * take_out_scale(t, reader);
}

bool flash_adopt_formula(Ir *ir, Flash *flash, Node *x, const Node *product) {
    size_t count = (size_t)(x->id - product->id) + 1;
    Translation t = {ir,
                     flash,
                     product,
                     flash_score_sizes(flash),
                     differentiate_find_active(ir),
                     ir_find_dependents(ir, product, x),
                     NEW_ARRAY(ir->arena, Node *, count)};
    t.twins[0] = flash_score(ir, flash);
    Node *formula = translate(&t, x, 0);
    if (t.has_failed)
        return false;
    flash->scale = take_out_scale(&t, t.twins[0]);
    flash->seen = ir_cast(ir, formula, F32);
    return true;
}

static Node *bias_of(Ir *ir, Node *formula) {
    Node *const *of = formula->operands, *inner;
    if (formula->op == OP_SCORE)
        return ir_like(ir, formula, 0);
    if (formula->op == OP_ADD && of[0]->is_virtual != of[1]->is_virtual &&
        (inner = bias_of(ir, of[of[1]->is_virtual])))
        return ir_pointwise(ir, OP_ADD, inner, of[of[0]->is_virtual], NULL);
    if (formula->op == OP_SUB && !of[1]->is_virtual && (inner = bias_of(ir, of[0])))
        return ir_pointwise(ir, OP_SUB, inner, of[1], NULL);
    bool hides = formula->op == OP_WHERE && !of[0]->is_virtual && of[2]->op == OP_CONSTANT &&
                 of[2]->with.constant.real == -INFINITY;
    return hides && (inner = bias_of(ir, of[1])) ? ir_pointwise(ir, OP_WHERE, of[0], inner, of[2])
                                                 : NULL;
}

Node *flash_bias_of(Ir *ir, const Node *flash) {
    Node *const *of = flash->operands;
    Node *bias = bias_of(ir, of[FLASH_PARTIAL]), *seen = bias_of(ir, of[FLASH_SEEN]);
    if (!bias || !seen || !(flash->with.position & FLASH_LISTED))
        return seen ? bias : NULL;
    Node *kind = flash_kind_of_scores(ir, bias->sizes, of[FLASH_KINDS]);
    bias =
        ir_pointwise(ir, OP_WHERE, ir_with_number(ir, OP_EQ, kind, KIND_SEEN, false), seen, bias);
    return ir_pointwise(ir, OP_WHERE, ir_with_number(ir, OP_EQ, kind, KIND_HIDDEN, false),
                        ir_like(ir, bias, -INFINITY), bias);
}
