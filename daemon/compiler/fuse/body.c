#include "daemon/compiler/fuse/body.h"

/* A thread holds a sum for each of its elements of a row, which bounds the first two. */
enum { MAX_BANDED = 4, LONGEST_BANDED_ROW = 4096, SHORTEST_BANDED_ROW = 128 };

static Scalar *evaluate(Body *b, Node *node, const Dims *index, Scalar *mask);

static void need(Body *b, Scalar *scalar, Scalar *other) {
    if (!other)
        return;
    PUSH(b->f->p->arena, scalar->needs, other);
    scalar->uses |= other->uses;
    scalar->phase = other->phase > scalar->phase ? other->phase : scalar->phase;
}

static void need_atoms(Body *b, Scalar *scalar, const Expr *e) {
    for (int i = 0; e && i < e->count; i++)
        for (int k = 0; k < e->terms[i].product->degree; k++)
            need(b, scalar, body_atom(b, e->terms[i].product->atoms[k]));
}

static Scalar *add(Body *b, Scalar given) {
    Arena *arena = b->f->p->arena;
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
    return scalar;
}

static Scalar **atom_slot(Body *b, const Atom *atom) {
    return (Scalar **)table_slot(b->f->p->arena, &b->atoms, &atom, sizeof(const Atom *));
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

/* NULL stands for true. */
static Scalar *both(Body *b, Scalar *x, Scalar *y) {
    return x && y ? operation(b, OP_AND, BOOL, x, y, NULL) : x ? x : y;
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
    *condition = both(b, *condition, add(b, test));
    return true;
}

static Scalar *evaluate_update(Body *b, Node *node, const Dims *index, Scalar *mask) {
    const Map *map = node->with.map;
    Node *piece = node->operands[1];
    const Expr *one = ir_int(b->f->p, 1);
    Dims inner = dims_filled(piece->sizes.rank, ir_int(b->f->p, 0));
    Scalar *inside = NULL;
    bool possible = true;
    for (int d = 0; possible && d < index->rank; d++) {
        int k = 0;
        while (k < inner.rank && (map->axis[k] != d || expr_is(map->step.at[k], 0)))
            k++;
        const Expr *step = k < inner.rank ? map->step.at[k] : one;
        const Expr *count = k < inner.rank ? piece->sizes.at[k] : one;
        const Expr *distance = expr_sub(index->at[d], map->start.at[d]);
        if (k < inner.rank)
            inner.at[k] = expr_div(distance, step);
        /* The index is within this node's sizes, which its range may not show. */
        const Expr *last = expr_mul(expr_plus(count, -1), step);
        bool from_edge = expr_is(map->start.at[d], 0);
        bool to_edge = expr_plus(expr_add(map->start.at[d], last), 1) == node->sizes.at[d];
        possible = (from_edge || require(b, &inside, distance)) &&
                   (to_edge || require(b, &inside, expr_sub(last, distance))) &&
                   require(b, &inside, expr_times(expr_mod(distance, step), -1));
    }
    if (!possible)
        return evaluate(b, node->operands[0], index, mask);
    Scalar *value = evaluate(b, piece, &inner, both(b, mask, inside));
    if (!inside)
        return value;
    return operation(b, OP_WHERE, node->dtype, inside, value,
                     evaluate(b, node->operands[0], index, mask));
}

/* The element of a gather's or a scatter's first operand that its last operands name. */
static Dims indexed_element(Body *b, Node *node, const Dims *index, Scalar *mask) {
    Dims at = node->operands[0]->sizes;
    for (int d = 0; d < at.rank; d++) {
        Scalar *position = evaluate(b, node->operands[node->count - at.rank + d], index, mask);
        if (position->kind == SCALAR_INDEX) {
            at.at[d] = position->index;
            continue;
        }
        /* Even a dimension of size 1 keeps its variable, so that the index is still checked. */
        at.at[d] = expr_variable(expr_max(at.at[d], ir_int(b->f->p, 2)), position->uses);
        const Atom *atom = expr_atom(at.at[d]);
        *atom_slot(b, atom) =
            add(b, (Scalar){SCALAR_ATOM, I64, .operands = {position}, .atom = atom});
    }
    return at;
}

/* Each run of dimensions with the same product on both sides is converted alone. So an index that
 * is out of range, under a mask, does not tangle with the others. */
static Dims reshaped_element(Program *p, const Dims *sizes, const Dims *index, const Dims *source) {
    Dims at = dims_filled(source->rank, ir_int(p, 0));
    const Expr *flat = ir_int(p, 0), *covered = ir_int(p, 1), *run = covered;
    Axes axes = 0;
    for (int k = sizes->rank, d = source->rank; k || d;) {
        if (k && (!d || expr_proves_le(covered, run))) {
            k--;
            flat = expr_add(flat, expr_mul(index->at[k], covered));
            covered = expr_mul(covered, sizes->at[k]);
        } else {
            axes |= 1u << --d;
            run = expr_mul(run, source->at[d]);
        }
        if ((covered == run && axes) || (!k && !d)) {
            index_split(&at, expr_rejoin(flat), source, order_row_major(), axes);
            flat = ir_int(p, 0);
            covered = run = ir_int(p, 1);
            axes = 0;
        }
    }
    return at;
}

static Scalar *evaluate_random(Body *b, Node *node, const Dims *index, Scalar *mask) {
    Program *p = b->f->p;
    Dims strides = dims_dense(&node->sizes, order_row_major());
    const Expr *position = index_flatten(p->algebra, index, &strides);
    const Expr *per_block = ir_int(p, node->dtype == I32 ? 8 : 4);
    Scalar *seed = evaluate(b, node->operands[0], &(Dims){0}, mask);
    Scalar *block =
        add(b, (Scalar){SCALAR_PHILOX, .operands = {seed}, .constant.integer = node->with.position,
                        .index = expr_div(position, per_block)});
    return add(b, (Scalar){SCALAR_BITS, node->dtype, .operands = {block},
                           .index = expr_mod(position, per_block)});
}

static Scalar *evaluate_unrolled(Body *b, Node *node, const Dims *index, Scalar *mask) {
    const Program *p = b->f->p;
    Node *x = node->operands[0];
    Scalar *result = NULL;
    for (int64_t i = 0; i < reduction_length(p, node)->min; i++) {
        Dims at = *index;
        index_split(&at, ir_int(p, i), &x->sizes, order_row_major(), node->with.axes);
        Scalar *value = evaluate(b, x, &at, mask);
        result =
            result ? operation(b, node->with.combiner, node->dtype, result, value, NULL) : value;
    }
    Number nothing = op_identity(node->with.combiner, node->dtype);
    return result ? result : add(b, (Scalar){SCALAR_CONSTANT, node->dtype, .constant = nothing});
}

static Scalar *compute(Body *b, Node *node, const Dims *index, Scalar *mask) {
    Program *p = b->f->p;
    Dims at = {0};
    switch (node->op) {
    case OP_CONSTANT:
        return add(b, (Scalar){SCALAR_CONSTANT, node->dtype, .constant = node->with.constant});
    case OP_SIZE: return add(b, (Scalar){SCALAR_SIZE, node->dtype, .index = node->with.size});
    case OP_IOTA:
        return add(b, (Scalar){SCALAR_INDEX, I64, .index = index->at[node->with.position]});
    case OP_RESHAPE:
        at = reshaped_element(p, &node->sizes, index, &node->operands[0]->sizes);
        return evaluate(b, node->operands[0], &at, mask);
    case OP_VIEW:
        at = map_apply(node->with.map, index);
        return evaluate(b, node->operands[0], &at, mask);
    case OP_ALIAS:
    case OP_COPY:
    case OP_WRITE: return evaluate(b, node->operands[0], index, mask);
    case OP_UPDATE: return evaluate_update(b, node, index, mask);
    case OP_GATHER:
        at = indexed_element(b, node, index, mask);
        return evaluate(b, node->operands[0], &at, mask);
    case OP_RANDOM: return evaluate_random(b, node, index, mask);
    case OP_REDUCE: return evaluate_unrolled(b, node, index, mask);
    default: break;
    }
    Scalar scalar = {SCALAR_OP, node->dtype, node->op, .index = node->with.size,
                     .mask = node->op == OP_CHECK ? mask : NULL};
    for (int i = 0; i < node->count; i++)
        scalar.operands[i] = evaluate(b, node->operands[i], index, mask);
    return add(b, scalar);
}

static Scalar *load(Body *b, Node *node, const Expr *address, Scalar *mask) {
    unsigned uses = 0;
    EACH (member, b->members) {
        if (member->node == node && !member->is_banded && (b->proven || member->address == address))
            return member->value;
        uses |= member->node == node ? USES_OTHERS : 0;
    }
    /* A mask that differs between lanes would break up a wide load, and may not be needed. */
    Program *p = b->f->p;
    if (mask && (mask->uses & USES_LANE) && address->min >= 0 &&
        expr_proves_lt(address, dims_span(p->algebra, &node->sizes, &node->strides)))
        mask = NULL;
    return add(b, (Scalar){SCALAR_LOAD, node->dtype, .mask = mask, .index = address, .source = node,
                           .uses = uses});
}

static void visit(Body *b, Node *node) {
    void **seen = table_slot(b->f->p->arena, &b->seen, &node, sizeof(Node *));
    if (!*seen)
        PUSH(b->f->p->arena, b->visited, *seen = node);
}

static Scalar *evaluate(Body *b, Node *node, const Dims *index, Scalar *mask) {
    Program *p = b->f->p;
    bool loads = b->f->of[node->id].stored && ir_class(node) != CLASS_SOURCE;
    Dims at = loads ? DIMS(index_flatten(p->algebra, index, &node->strides)) : *index;
    const void *key[2 + MAX_DIMS] = {node, mask};
    for (int d = 0; d < at.rank; d++)
        key[2 + d] = at.at[d];
    void **slot = table_slot(p->arena, &b->values, key, (2 + (size_t)at.rank) * sizeof *key);
    if (!*slot) {
        *slot = loads ? load(b, node, at.at[0], mask) : compute(b, node, index, mask);
        visit(b, node);
    }
    return *slot;
}

int64_t body_choose_band(const Target *target, const Expr *rows, const Expr *length) {
    if (!expr_is_constant(rows) || !expr_is_constant(length) || length->min < SHORTEST_BANDED_ROW ||
        length->min > LONGEST_BANDED_ROW)
        return 0;
    /* Two blocks fit a processor whatever registers they need, so none is left for a second wave.
     */
    int64_t most = (int64_t)target->processors * 2;
    for (int64_t bands = most; bands > most / 2; bands--)
        if (rows->min && rows->min % (bands * BAND_UNIT) == 0)
            return rows->min / bands;
    return 0;
}

Body *body_new(const Fusion *f, const Node *leader) {
    Program *p = f->p;
    Body *b = NEW(p->arena, Body);
    *b = (Body){f, .rows = ir_numel(p, leader->op == OP_SCATTER ? leader->operands[1] : leader),
                .length = ir_int(p, 1), .lanes = 1};
    if (needs_rows(p, leader)) {
        Dims kept = dims_select(&leader->sizes, ~leader->with.axes);
        b->anchor = leader;
        b->rows = dims_product(p->algebra, &kept);
        b->length = reduction_length(p, leader);
    }
    b->row = expr_variable(b->rows, 0);
    b->step = expr_variable(b->length, USES_STEP);
    return b;
}

/* The element of a reduction's or a scan's operand that belongs to the point. */
static Dims operand_index(const Body *b, const Node *node) {
    const Node *x = node->operands[0];
    Dims index;
    index_split(&index, b->row, &x->sizes, ir_order(x), ~node->with.axes);
    index_split(&index, b->step, &x->sizes, ir_order(x), node->with.axes);
    return index;
}

static const Expr *point_position(const Body *b) {
    const Node *x = b->anchor->operands[0];
    Dims index = operand_index(b, b->anchor), strides = dims_dense(&x->sizes, ir_order(x));
    return index_flatten(b->f->p->algebra, &index, &strides);
}

static Scalar *add_loop(Body *b, Node *node, Dims *index) {
    *index = operand_index(b, node);
    bool scans = node->op == OP_SCAN;
    Scalar *value = add(b, (Scalar){scans ? SCALAR_SCAN : SCALAR_REDUCE,
                                    node->dtype,
                                    node->with.combiner,
                                    {evaluate(b, node->operands[0], index, NULL)},
                                    .uses = USES_STEP});
    if (scans)
        return value;
    value->phase++;
    value->uses = (value->uses & USES_OTHERS) | b->row->uses;
    for (int d = 0; d < index->rank; d++)
        if (axes_have(node->with.axes, d))
            index->at[d] = ir_int(b->f->p, 0);
    return value;
}

/* Whether it sums [bands, band, length], as that lies in memory, over the middle. */
static bool add_banded(Body *b, Node *node) {
    Program *p = b->f->p;
    Node *x = node->operands[0];
    int64_t band = body_choose_band(p->job->target, b->rows, b->length);
    int others = 0;
    EACH (member, b->members)
        others += member->is_banded;
    if (!band || others == MAX_BANDED || node->with.combiner != OP_ADD || node->dtype != F32 ||
        !expr_is(reduction_length(p, node), band) || ir_numel(p, x) != expr_mul(b->rows, b->length))
        return false;
    const Expr *position = expr_add(expr_mul(b->row, b->length), b->step);
    Dims index, strides = dims_dense(&x->sizes, ir_order(x));
    int dim = __builtin_ctz(node->with.axes);
    if (!b->proven && (position != point_position(b) || node->with.axes != 1u << dim ||
                       strides.at[dim] != b->length))
        return false;
    index_split(&index, position, &x->sizes, ir_order(x), ~0u);
    Member member = {node, .per_point = true, .is_banded = true, b->step,
                     evaluate(b, x, &index, NULL)};
    if (member.value->uses & USES_OTHERS)
        return false;
    visit(b, node);
    PUSH(p->arena, b->members, arena_copy(p->arena, &member, sizeof member));
    return true;
}

/* A thread may write to an input only where no other thread reads it. */
static bool disturbs_a_read(const Body *b, const Node *write, const Expr *address) {
    EACH (scalar, b->scalars)
        if (scalar->kind == SCALAR_LOAD && scalar->source->op == OP_INPUT &&
            scalar->source->with.position == write->with.position && scalar->index != address)
            return true;
    return false;
}

bool body_add(Body *b, Node *node) {
    Program *p = b->f->p;
    const Expr *numel = ir_numel(p, node);
    if (b->anchor && needs_rows(p, node) && reduces_rows(b->anchor) != reduces_rows(node))
        return reduces_rows(b->anchor) && add_banded(b, node);
    Member member = {node, .per_point = node->op == OP_SCAN || numel != b->rows};
    Dims index;
    if (node->op == OP_SCATTER) { /* it is alone, and its domain is its values */
        Node *values = node->operands[1];
        index_split(&index, b->row, &values->sizes, ir_order(values), ~0u);
        member = (Member){node, .value = evaluate(b, values, &index, NULL)};
        index = indexed_element(b, node, &index, NULL);
    } else if (needs_rows(p, node)) {
        if (node != b->anchor && (member.per_point || reduction_length(p, node) != b->length))
            return false;
        member.value = add_loop(b, node, &index);
    } else {
        if (member.per_point && (!b->anchor || numel != expr_mul(b->rows, b->length)))
            return false;
        index_split(&index, member.per_point ? point_position(b) : b->row, &node->sizes,
                    ir_order(node), ~0u);
        member.value = compute(b, node, &index, NULL);
    }
    member.address = index_flatten(p->algebra, &index, &node->strides);
    if (member.value->uses & USES_OTHERS)
        return false;
    if (node->op == OP_WRITE && !b->proven && disturbs_a_read(b, node, member.address))
        return false;
    visit(b, node);
    PUSH(p->arena, b->members, arena_copy(p->arena, &member, sizeof member));
    return true;
}
