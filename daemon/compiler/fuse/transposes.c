/* What fusion must know of large transposes. Only a kernel without a loop can do them in tiles. */
#include "daemon/compiler/fuse/body.h"
#include "daemon/compiler/fuse/fuse.h"

enum { LEAST_TRANSPOSED = 1 << 20 }; /* elements */

static bool is_large(const Body *body) {
    return expr_hint(body->rows) >= LEAST_TRANSPOSED;
}

static bool is_plain(const Group *group) {
    return group_is_kernel(group) && !group->anchor && !scatters(group->members.at[0]);
}

bool fusion_spoils_tiles(const Fusion *f, const Group *group, Node *node) {
    if (!group_is_kernel(group) || group_has_matrix(group) || scatters(node) ||
        needs_rows(f->ir, node) == (group->anchor != NULL))
        return false;
    Body *plain = group->anchor ? body_new(f, node) : group->body;
    return is_large(plain) && (!group->anchor || body_add(plain, node)) &&
           body_find_transposed(plain);
}

static bool share_a_load(const Body *a, const Body *b) {
    EACH (ours, a->scalars)
        EACH (theirs, b->scalars)
            if (ours->kind == SCALAR_LOAD && (ours->uses & USES_VARIABLE) &&
                ours->source == theirs->source && ours->index == theirs->index)
                return true;
    return false;
}

bool fusion_reads_the_other_way(const Fusion *f, const Group *group, Node *node) {
    if (!is_plain(group) || !is_large(group->body) || scatters(node) || needs_rows(f->ir, node) ||
        ir_numel(f->ir, node) != group->body->rows)
        return false;
    Body *own = body_new(f, node);
    own->row = group->body->row;
    return body_add(own, node) &&
           !body_find_transposed(own) != !body_find_transposed(group->body) &&
           !share_a_load(own, group->body);
}

/* Of the dimension along which a tensor with these strides is contiguous; -1 if packs do not fill
 * it. */
static int find_packed_dim(const Dims *sizes, const Dims *strides) {
    for (int d = 0; d < sizes->rank; d++)
        if (expr_is(strides->at[d], 1) && expr_is_multiple(sizes->at[d], MAX_LANES))
            return d;
    return -1;
}

bool fusion_copies_crosswise(const Fusion *f, const Group *group, const Node *node) {
    if (node->op != OP_COPY || !is_plain(group) || !is_large(group->body) ||
        ir_numel(f->ir, node) != group->body->rows)
        return false;
    const Location *from = &node->operands[0]->location;
    if (!from->base || f->of[from->base->id].group != group)
        return false;
    int read = find_packed_dim(&node->sizes, &from->strides),
        written = find_packed_dim(&node->sizes, &node->strides);
    return read >= 0 && written >= 0 && read != written;
}
