/* A body's domain, and which nodes fit it: each member's elements are matched to the domain's rows
 * or to its points. */
#include "daemon/compiler/fuse/body.h"

Body *body_new(const Fusion *f, const Node *leader) {
    Ir *ir = f->ir;
    Body *b = NEW(ir->arena, Body);
    *b = (Body){f, .rows = ir_numel(ir, leader->op == OP_SCATTER ? leader->operands[1] : leader),
                .length = ir_int(ir, 1), .lanes = 1};
    if (needs_rows(ir, leader)) {
        Dims kept = dims_select(&leader->sizes, ~leader->with.axes);
        b->anchor = leader;
        b->rows = dims_product(ir->algebra, &kept);
        b->length = reduction_length(ir, leader);
    }
    b->row = expr_variable(b->rows, 0);
    b->step = expr_variable(b->length, USES_STEP);
    return b;
}

/* The element of a loop's operand that belongs to the point. */
static Dims operand_index(const Body *b, const Node *node) {
    const Node *x = node->operands[0];
    Dims index;
    index_split(&index, b->row, &x->sizes, ir_order(x), ~node->with.axes);
    index_split(&index, b->step, &x->sizes, ir_order(x), node->with.axes);
    return index;
}

const Expr *body_point_position(const Body *b) {
    const Node *x = b->anchor->operands[0];
    Dims index = operand_index(b, b->anchor), strides = dims_dense(&x->sizes, ir_order(x));
    return index_flatten(b->f->ir->algebra, &index, &strides);
}

/* `index` becomes that of the node's own element. */
static Scalar *add_loop(Body *b, Node *node, Dims *index) {
    *index = operand_index(b, node);
    Scalar *value = body_combine(b, node, index);
    for (int d = 0; node->op == OP_REDUCE && d < index->rank; d++)
        if (axes_have(node->with.axes, d))
            index->at[d] = ir_int(b->f->ir, 0);
    return value;
}

bool body_admit(Body *b, Member member) {
    Arena *arena = b->f->ir->arena;
    for (int i = 0; i < member.address->count; i++)
        for (int k = 0; k < member.address->terms[i].product->degree; k++)
            PUSH(arena, member.address_needs,
                 body_atom(b, member.address->terms[i].product->atoms[k]));
    if ((member.value->uses | member.address->uses) & USES_OTHERS)
        return false;
    EACH (atom, member.address_needs)
        if (atom->phase) /* its value alone says in which phase a member is stored */
            return false;
    body_visit(b, member.node);
    PUSH(arena, b->members, arena_copy(arena, &member, sizeof member));
    return true;
}

/* A thread may write to an input only where no other thread reads it, and no later phase. */
static bool disturbs_a_read(const Body *b, const Node *write, const Expr *address) {
    for (size_t i = 0; b->pairs && i < b->f->of[b->pairs->product->id].reads.count; i++)
        if (ir_input_of(b->f->of[b->pairs->product->id].reads.at[i]) == ir_input_of(write))
            return true;
    EACH (scalar, b->scalars)
        if (scalar->kind == SCALAR_LOAD && ir_input_of(scalar->source) == ir_input_of(write) &&
            (b->anchor || write->with.indexed || scalar->index != address))
            return true;
    return false;
}

static bool add_at(Body *b, Member member, const Dims *index) {
    member.address = body_address(b, member.node, index);
    if (member.node->op == OP_WRITE && !b->proven &&
        disturbs_a_read(b, member.node, member.address))
        return false;
    return body_admit(b, member);
}

static bool add_computed(Body *b, Member member, const Expr *position) {
    Node *node = member.node;
    const Dims *strides =
        b->f->of[node->id].is_crosswise ? &node->operands[0]->location.strides : &node->strides;
    Dims index;
    index_split(&index, position, &node->sizes, order_of(&node->sizes, strides), ~0u);
    member.value = body_compute(b, node, &index, NULL);
    return add_at(b, member, &index);
}

bool body_add_element(Body *b, Node *node, const Expr *position) {
    return add_computed(b, (Member){node}, position);
}

bool body_add(Body *b, Node *node) {
    Ir *ir = b->f->ir;
    const Expr *numel = ir_numel(ir, node);
    if (b->anchor && needs_rows(ir, node) && reduces_rows(b->anchor) != reduces_rows(node))
        return b->f->adopt(b, node);
    Member member = {node, .per_point = fills_rows(node) || numel != b->rows};
    Dims index;
    if (node->op == OP_SCATTER) { /* it is alone, and its domain is its values */
        Node *values = node->operands[1];
        index_split(&index, b->row, &values->sizes, ir_order(values), ~0u);
        member = (Member){node, .value = body_evaluate(b, values, &index, NULL)};
        index = body_indexed_element(b, node, node->sizes, &index, NULL);
    } else if (needs_rows(ir, node)) {
        if (node != b->anchor && (member.per_point || reduction_length(ir, node) != b->length))
            return false;
        member.value = add_loop(b, node, &index);
    } else if (member.per_point) {
        return b->anchor && numel == expr_mul(b->rows, b->length) &&
               add_computed(b, member, body_point_position(b));
    } else {
        return add_computed(b, member, b->row);
    }
    return add_at(b, member, &index);
}

bool body_takes_indices(const Body *body) {
    EACH (scalar, body->scalars)
        if ((scalar->kind == SCALAR_OP && scalar->op == OP_CHECK) ||
            (scalar->kind == SCALAR_ATOM && scalar->operands[0]))
            return true;
    return false;
}
