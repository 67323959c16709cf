/* Which loads and stores are *packs*: several neighbouring elements in one aligned access. */
#include "daemon/compiler/emit/emitter.h"

bool emitter_is_aligned(const Emitter *e, const Node *node) {
    return ir_input_of(node) < 0 || ir_input_is_aligned(e->ir, ir_input_of(node));
}

/* `along` runs over the elements of a pack, and has the flag `uses`. */
static const Expr *find_pack(const Emitter *e, const Node *node, const Expr *address,
                             const Scalar *mask, const Expr *along, unsigned uses) {
    if (expr_is(along, 0) || (mask && (mask->uses & uses)) || !emitter_is_aligned(e, node))
        return NULL;
    const Expr *first = expr_sub(address, along);
    return !(first->uses & uses) && expr_is_multiple(first, along->max + 1) ? first : NULL;
}

const Expr *emitter_pack_address(const Emitter *e, const Node *node, const Expr *address,
                                 const Scalar *mask) {
    return find_pack(e, node, address, mask, e->geometry.l, USES_LANE);
}

static bool has_only_terms_of(const Expr *part, const Expr *whole) {
    int shared = 0;
    for (int i = 0; i < part->count; i++)
        for (int k = 0; k < whole->count; k++)
            shared += part->terms[i].product == whole->terms[k].product;
    return shared == part->count;
}

/* Such as the pairs that a rotary embedding swaps, or the angles that it repeats. */
static Span find_shuffled(const Emitter *e, const Scalar *load) {
    const Node *x = load->source;
    if (e->rolls_lanes || (load->mask && (load->mask->uses & USES_LANE)) ||
        !(load->index->uses & USES_LANE) || !emitter_is_aligned(e, x))
        return (Span){0};
    const Expr *end = dims_span(e->ir->algebra, &x->sizes, &x->strides);
    end = x->op == OP_REREAD || x->op == OP_WRITE ? expr_add(end, x->with.size) : end;
    for (int count = 2; count <= e->geometry.lanes && expr_is_multiple(end, count); count *= 2) {
        const Expr *first = expr_times(expr_over(load->index, count), count);
        if (!(first->uses & USES_LANE) && has_only_terms_of(first, load->index))
            return (Span){first, count};
    }
    return (Span){0};
}

Span emitter_find_span(const Emitter *e, const Scalar *load) {
    const Expr *first = emitter_pack_address(e, load->source, load->index, load->mask);
    return first ? (Span){first, e->geometry.lanes} : find_shuffled(e, load);
}

const Expr *emitter_turns_address(const Emitter *e, const Scalar *load) {
    bool is_square =
        load->kind == SCALAR_LOAD && (load->uses & USES_LANE) && !emitter_find_span(e, load).first;
    return is_square ? find_pack(e, load->source, load->index, load->mask, e->geometry.c, USES_STEP)
                     : NULL;
}

const Expr *emitter_store_address(const Emitter *e, const Member *member) {
    return member->is_term ? NULL : emitter_pack_address(e, member->node, member->address, NULL);
}

const Expr *emitter_turns_store_address(const Emitter *e, const Member *member) {
    bool is_square =
        e->body->f->of[member->node->id].is_crosswise && (member->address->uses & USES_LANE);
    return is_square ? find_pack(e, member->node, member->address, NULL, e->geometry.c, USES_STEP)
                     : NULL;
}

bool emitter_has_packs(const Emitter *e) {
    EACH (scalar, e->body->scalars)
        if (scalar->kind == SCALAR_LOAD &&
            emitter_pack_address(e, scalar->source, scalar->index, scalar->mask))
            return true;
    EACH (member, e->body->members)
        if (e->body->f->of[member->node->id].escapes && emitter_store_address(e, member))
            return true;
    return false;
}
