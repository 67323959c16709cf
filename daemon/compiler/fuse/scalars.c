/* From a node and an index to the scalars that compute that element. A stored node is loaded, a
 * view changes the index, and any other is computed from its operands. Each element is worked out
 * once. */
#include "daemon/compiler/fuse/body.h"
#include "daemon/compiler/fuse/weight.h"

static void need(Body *b, Scalar *scalar, Scalar *other) {
    if (!other)
        return;
    PUSH(b->f->ir->arena, scalar->needs, other);
    scalar->uses |= other->uses;
    scalar->phase = other->phase > scalar->phase ? other->phase : scalar->phase;
}

static void need_atoms(Body *b, Scalar *scalar, const Expr *e) {
    for (int i = 0; e && i < e->count; i++)
        for (int k = 0; k < e->terms[i].product->degree; k++)
            need(b, scalar, body_atom(b, e->terms[i].product->atoms[k]));
}

int scalar_weight(const Scalar *scalar) {
    return scalar->kind == SCALAR_OP       ? op_weight(scalar->op, scalar->dtype)
           : scalar->kind == SCALAR_PHILOX ? PHILOX_WEIGHT
                                           : 1;
}

static Scalar *add(Body *b, Scalar given) {
    Arena *arena = b->f->ir->arena;
    Scalar *scalar = arena_copy(arena, &given, sizeof given);
    for (size_t i = 0; i < COUNT_OF(given.operands); i++)
        need(b, scalar, given.operands[i]);
    need(b, scalar, given.mask);
    if (given.kind != SCALAR_SIZE)
        need_atoms(b, scalar, given.index);
    if (given.atom) {
        scalar->uses |= given.atom->uses;
        need_atoms(b, scalar, given.atom->a);
        need_atoms(b, scalar, given.atom->b);
    }
    scalar->id = (int)b->scalars.count;
    PUSH(arena, b->scalars, scalar);
    b->weight += scalar_weight(scalar);
    b->phases = scalar->phase < b->phases ? b->phases : scalar->phase + 1;
    return scalar;
}

static Scalar **atom_slot(Body *b, const Atom *atom) {
    return (Scalar **)table_slot(b->f->ir->arena, &b->atoms, &atom, sizeof(const Atom *));
}

Scalar *body_atom(Body *b, const Atom *atom) {
    Scalar **slot = atom_slot(b, atom);
    bool is_computed = atom->a && (atom->uses & USES_VARIABLE);
    if (!*slot)
        *slot = add(b, (Scalar){is_computed ? SCALAR_ATOM : SCALAR_VARIABLE, I64, .atom = atom});
    return *slot;
}

static Scalar *operation(Body *b, Op op, DType dtype, Scalar *x, Scalar *y, Scalar *z) {
    return add(b, (Scalar){SCALAR_OP, dtype, op, {x, y, z}});
}

Scalar *body_sum(Body *b, int side) {
    return add(b, (Scalar){SCALAR_SUM, F32, .constant.integer = side});
}

/* Each condition exists once, so that loads under equal masks can be told to be so. */
static Scalar *condition_of(Body *b, Scalar given) {
    const void *key[] = {given.index, given.operands[0], given.operands[1]};
    void **slot = table_slot(b->f->ir->arena, &b->conditions, key, sizeof key);
    return *slot ? *slot : (*slot = add(b, given));
}

/* NULL stands for true. */
static Scalar *both(Body *b, Scalar *x, Scalar *y) {
    return x && y ? condition_of(b, (Scalar){SCALAR_OP, BOOL, OP_AND, {x, y}}) : x ? x : y;
}

/* Adds "e >= 0" to a condition. False if that never holds. */
static bool require(Body *b, Scalar **condition, const Expr *e) {
    const Expr *zero = expr_int(e->algebra, 0);
    if (expr_proves_le(zero, e))
        return true;
    if (expr_proves_lt(e, zero))
        return false;
    /* Dividing keeps the sign, and often shows that all of a thread's lanes agree. */
    const Expr *coarse = expr_over(e, b->lanes);
    Scalar test = {SCALAR_TEST, BOOL, .index = coarse->uses & USES_LANE ? e : coarse};
    *condition = both(b, *condition, condition_of(b, test));
    return true;
}

static Scalar *evaluate_update(Body *b, Node *node, const Dims *index, Scalar *mask) {
    const Map *map = node->with.map;
    Node *piece = node->operands[1];
    const Expr *one = ir_int(b->f->ir, 1);
    Dims inner = dims_filled(piece->sizes.rank, ir_int(b->f->ir, 0));
    Scalar *inside = NULL, *needed = mask;
    bool possible = true;
    for (int d = 0; possible && d < index->rank; d++) {
        int k = 0;
        while (k < inner.rank && (map->axis[k] != d || expr_is(map->step.at[k], 0)))
            k++;
        const Expr *step = k < inner.rank ? map->step.at[k] : one;
        const Expr *count = k < inner.rank ? piece->sizes.at[k] : one;
        const Expr *distance = expr_sub(index->at[d], map->start.at[d]);
        if (!expr_is(count, 1))
            inner.at[k] = expr_div(distance, step);
        /* The index is within this node's sizes, which its range may not show. */
        const Expr *last = expr_mul(expr_plus(count, -1), step);
        bool from_edge = expr_is(map->start.at[d], 0);
        bool to_edge = expr_plus(expr_add(map->start.at[d], last), 1) == node->sizes.at[d];
        Scalar *within = NULL;
        possible = (from_edge || require(b, &within, distance)) &&
                   (to_edge || require(b, &within, expr_sub(last, distance))) &&
                   require(b, &within, expr_times(expr_mod(distance, step), -1));
        inside = both(b, inside, within);
        /* Where lanes take turns, as in a stack's last dimension, all may read the piece. */
        if (within && !(expr_is(count, 1) && (within->uses & USES_LANE)))
            needed = both(b, needed, within);
    }
    if (!possible)
        return body_evaluate(b, node->operands[0], index, mask);
    Scalar *value = body_evaluate(b, piece, &inner, needed);
    if (!inside)
        return value;
    return operation(b, OP_WHERE, node->dtype, inside, value,
                     body_evaluate(b, node->operands[0], index, mask));
}

/* Even a dimension of size 1 keeps its variable, so that the index is still checked. */
static const Expr *variable_for(Body *b, Scalar *position, const Expr *size) {
    const void *key[] = {position, size};
    const Expr **known = (const Expr **)table_slot(b->f->ir->arena, &b->indices, key, sizeof key);
    if (!*known) {
        *known = expr_variable(expr_max(size, ir_int(b->f->ir, 2)), position->uses);
        const Atom *atom = expr_atom(*known);
        *atom_slot(b, atom) =
            add(b, (Scalar){SCALAR_ATOM, I64, .operands = {position}, .atom = atom});
    }
    return *known;
}

Dims body_indexed_element(Body *b, Node *node, Dims sizes, const Dims *index, Scalar *mask) {
    Dims at = sizes;
    for (int d = 0; d < at.rank; d++) {
        Scalar *position = body_evaluate(b, node->operands[node->count - at.rank + d], index, mask);
        if (position->kind == SCALAR_INDEX) {
            at.at[d] = position->index;
            continue;
        }
        at.at[d] = variable_for(b, position, at.at[d]);
    }
    return at;
}

static Scalar *evaluate_random(Body *b, Node *node, const Dims *index, Scalar *mask) {
    Ir *ir = b->f->ir;
    Dims strides = dims_dense(&node->sizes, order_row_major());
    const Expr *position = index_flatten(ir->algebra, index, &strides);
    const Expr *per_block = ir_int(ir, node->dtype == I32 ? 8 : 4);
    Scalar *seed = body_evaluate(b, node->operands[0], &(Dims){0}, mask);
    Scalar *block =
        add(b, (Scalar){SCALAR_PHILOX, .operands = {seed}, .constant.integer = node->with.position,
                        .index = expr_div(position, per_block)});
    return add(b, (Scalar){SCALAR_BITS, node->dtype, .operands = {block},
                           .index = expr_mod(position, per_block)});
}

static Scalar *evaluate_unrolled(Body *b, Node *node, const Dims *index, Scalar *mask) {
    const Ir *ir = b->f->ir;
    Node *x = node->operands[0];
    Scalar *result = NULL;
    for (int64_t i = 0; i < reduction_length(ir, node)->min; i++) {
        Dims at = *index;
        index_split(&at, ir_int(ir, i), &x->sizes, order_row_major(), node->with.axes);
        Scalar *value = body_evaluate(b, x, &at, mask);
        result =
            result ? operation(b, node->with.combiner, node->dtype, result, value, NULL) : value;
    }
    Number nothing = op_identity(node->with.combiner, node->dtype);
    return result ? result : add(b, (Scalar){SCALAR_CONSTANT, node->dtype, .constant = nothing});
}

Scalar *body_compute(Body *b, Node *node, const Dims *index, Scalar *mask) {
    Ir *ir = b->f->ir;
    Dims at = {0};
    switch (node->op) {
    case OP_CONSTANT:
        return add(b, (Scalar){SCALAR_CONSTANT, node->dtype, .constant = node->with.constant});
    case OP_SIZE: return add(b, (Scalar){SCALAR_SIZE, node->dtype, .index = node->with.size});
    case OP_SCORE: return add(b, (Scalar){SCALAR_SCORE, F32});
    case OP_IOTA:
        return add(b, (Scalar){SCALAR_INDEX, I64, .index = index->at[node->with.position]});
    case OP_RESHAPE:
        at = index_reshape(ir->algebra, index, &node->sizes, &node->operands[0]->sizes);
        return body_evaluate(b, node->operands[0], &at, mask);
    case OP_VIEW:
        at = map_apply(node->with.map, index);
        return body_evaluate(b, node->operands[0], &at, mask);
    case OP_ALIAS:
    case OP_COPY:
    case OP_WRITE: return body_evaluate(b, node->operands[0], index, mask);
    case OP_UPDATE: return evaluate_update(b, node, index, mask);
    case OP_GATHER:
        at = body_indexed_element(b, node, node->operands[0]->sizes, index, mask);
        return body_evaluate(b, node->operands[0], &at, mask);
    case OP_RANDOM: return evaluate_random(b, node, index, mask);
    case OP_REDUCE: return evaluate_unrolled(b, node, index, mask);
    default: break;
    }
    Scalar scalar = {SCALAR_OP, node->dtype, node->op, .index = node->with.size,
                     .mask = node->op == OP_CHECK ? mask : NULL};
    for (int i = 0; i < node->count; i++)
        scalar.operands[i] = body_evaluate(b, node->operands[i], index, mask);
    if (b->is_formula)
        scalar_simplify_indices(ir->algebra, &scalar);
    return add(b, scalar);
}

static Scalar *load(Body *b, Node *node, const Expr *address, Scalar *mask) {
    unsigned uses = 0;
    EACH (member, b->members) {
        if (member->node == node && !member->is_term && (b->proven || member->address == address))
            return member->value;
        uses |= member->node == node ? USES_OTHERS : 0;
    }
    /* A mask that differs between lanes would break up a wide load, and may not be needed. */
    Ir *ir = b->f->ir;
    if (mask && (mask->uses & USES_LANE) && address->min >= 0 &&
        expr_proves_lt(address, dims_span(ir->algebra, &node->sizes, &node->strides)))
        mask = NULL;
    return add(b, (Scalar){SCALAR_LOAD, node->dtype, .mask = mask, .index = address, .source = node,
                           .uses = uses});
}

const Expr *body_address(Body *b, Node *node, const Dims *index) {
    const Indexed *indexed = node->with.indexed;
    Dims at = indexed ? body_indexed_element(b, node, indexed->sizes, index, NULL) : *index;
    const Expr *address =
        index_flatten(b->f->ir->algebra, &at, indexed ? &indexed->strides : &node->strides);
    bool has_offset = node->op == OP_WRITE || node->op == OP_REREAD;
    return has_offset ? expr_add(address, node->with.size) : address;
}

void body_visit(Body *b, Node *node) {
    void **seen = table_slot(b->f->ir->arena, &b->seen, &node, sizeof(Node *));
    if (!*seen)
        PUSH(b->f->ir->arena, b->visited, *seen = node);
}

Scalar *body_evaluate(Body *b, Node *node, const Dims *index, Scalar *mask) {
    Ir *ir = b->f->ir;
    bool loads = b->f->of[node->id].stored && ir_class(node) != CLASS_SOURCE;
    Dims at = loads ? DIMS(body_address(b, node, index)) : *index;
    const void *key[2 + MAX_DIMS] = {node, mask};
    for (int d = 0; d < at.rank; d++)
        key[2 + d] = at.at[d];
    void **slot = table_slot(ir->arena, &b->values, key, (2 + (size_t)at.rank) * sizeof *key);
    if (!*slot) {
        *slot = loads ? load(b, node, at.at[0], mask) : body_compute(b, node, index, mask);
        body_visit(b, node);
    }
    return *slot;
}

Scalar *body_combine(Body *b, Node *node, const Dims *index) {
    bool scans = node->op == OP_SCAN;
    Scalar *x = body_evaluate(b, node->operands[0], index, NULL);
    if (node->op == OP_SORT)
        return add(b, (Scalar){SCALAR_SORT, I64, .operands = {x}, .constant = {node->with.position},
                               .uses = USES_STEP});
    Scalar *value = add(b, (Scalar){scans ? SCALAR_SCAN : SCALAR_REDUCE,
                                    node->dtype,
                                    node->with.combiner,
                                    {x},
                                    .uses = USES_STEP});
    if (!scans) {
        value->phase++;
        value->uses = (value->uses & USES_OTHERS) | b->row->uses;
    }
    return value;
}
