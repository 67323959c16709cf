/* A thin product's launch costs as much as a good part of its work, so it takes in other groups.
 *
 * *Siblings* multiply the same rows, as those for queries, keys and values do. Each gets some of
 * the launch's blocks. The *prologue* is the group that makes those rows, such as a norm. If it is
 * small, each block runs all of it, and keeps the rows in shared memory. */
#include "daemon/compiler/fuse/body.h"
#include "daemon/compiler/fuse/fuse.h"

enum {
    MAX_SIBLINGS = 3,
    MAX_STAGED_BYTES = 28 << 10,
    /* What a prologue may read, in columns of 16-bit weights, of which a block reads 16. It is less
     * if a processor runs one block after another. */
    COLUMNS_IN_ONE_WAVE = 18,
    COLUMNS_IN_WAVES = 5,
    MAX_PROLOGUE_WEIGHT = 1024,
};

static bool is_product(const Group *group) {
    return group->anchor && group->anchor->op == OP_PRODUCT;
}

static void take_members(Fusion *f, Group *leader, Group *other) {
    EACH (member, other->members) {
        PUSH(f->ir->arena, leader->members, member);
        f->of[member->id].group = leader;
    }
    other->position = leader->position; /* for what reads its writes */
}

static bool may_be_sibling(const Fusion *f, const Group *leader, const Group *group,
                           const int *accesses) {
    return leader->siblings.count < MAX_SIBLINGS &&
           fusion_may_run_at(f, group, leader->position, accesses) &&
           group_count_buffers(f, leader) + group_count_buffers(f, group) <= MAX_BUFFERS;
}

static void join_siblings(Fusion *f) {
    Table leaders = {0}; /* by their rows */
    int *accesses = fusion_new_accesses(f);
    EACH (group, f->groups) {
        Group **leader = is_product(group)
                             ? (Group **)table_slot(f->ir->arena, &leaders, group->anchor->operands,
                                                    sizeof(Node *))
                             : NULL;
        if (leader && *leader && may_be_sibling(f, *leader, group, accesses) &&
            session_applies(f->ir->session, PASS_BATCH, group->anchor->call)) {
            PUSH(f->ir->arena, (*leader)->siblings, group);
            take_members(f, *leader, group);
        } else if (leader) {
            *leader = group;
        }
        EACH (member, group->members)
            fusion_note_accesses(f, member, accesses);
    }
}

static int64_t bytes_of(const Ir *ir, const Node *node) {
    return dims_span(ir->algebra, &node->sizes, &node->strides)->max *
           dtype_info(node->dtype)->bytes;
}

static bool is_small(const Fusion *f, const Group *prologue, const Group *product) {
    const Body *body = prologue->body;
    int64_t points = expr_mul(body->rows, body->length)->max,
            columns = product->anchor->sizes.at[2]->min, bytes = 0;
    if (points > MAX_STAGED_BYTES / 2 || body->weight > MAX_PROLOGUE_WEIGHT ||
        !expr_is_constant(body->length))
        return false;
    EACH (sibling, product->siblings)
        columns += sibling->anchor->sizes.at[2]->min;
    Table counted = {0};
    EACH (scalar, body->scalars) {
        void **seen = table_slot(f->ir->arena, &counted, &scalar->source, sizeof(Node *));
        int64_t elements = scalar->source && !*seen ? ir_numel(f->ir, scalar->source)->max : 0;
        bytes += (elements < 8 * points ? elements : points) * dtype_info(scalar->dtype)->bytes;
        *seen = scalar;
    }
    bool is_one_wave = columns <= 2 * 16 * f->ir->session->target->processors;
    int64_t column_bytes = 2 * product->anchor->operands[0]->sizes.at[2]->min;
    return bytes <= column_bytes * (is_one_wave ? COLUMNS_IN_ONE_WAVE : COLUMNS_IN_WAVES);
}

/* It gives nothing but `rows`, and has a plain loop or none. */
static bool is_plain(const Fusion *f, const Group *group, const Node *rows) {
    const Node *anchor = group->anchor;
    if (!group_is_kernel(group) || (anchor && (anchor->op != OP_REDUCE || !reduces_rows(anchor))))
        return false;
    EACH (member, group->body->members)
        if (member->is_term || scatters(member->node) || member->node->op == OP_WRITE ||
            (member->node != rows && f->of[member->node->id].escapes))
            return false;
    return true;
}

/* It now runs later, and beside the product's own writes. */
static bool stays_readable(const Fusion *f, const Group *prologue, const Group *product) {
    EACH (member, prologue->members)
        EACH (read, f->of[member->id].reads)
            if (ir_input_of(read) >= 0 && f->ir->inputs.at[ir_input_of(read)]->is_written)
                return false;
    return group_count_buffers(f, prologue) + group_count_buffers(f, product) <= MAX_BUFFERS;
}

/* By node id, how many other groups read it. */
static int *count_readers(const Fusion *f) {
    int *counts = NEW_ARRAY(f->ir->arena, int, f->ir->nodes.count);
    const Group **last = NEW_ARRAY(f->ir->arena, const Group *, f->ir->nodes.count);
    EACH (group, f->groups) {
        EACH (member, group->members) {
            const Group *reader = f->of[member->id].group;
            EACH (read, f->of[member->id].reads) {
                counts[read->id] +=
                    reader == group && last[read->id] != group && f->of[read->id].group != group;
                last[read->id] = reader == group ? group : last[read->id];
            }
        }
    }
    return counts;
}

static bool leads(const Fusion *f, const Group *group) {
    return f->of[group->members.at[0]->id].group == group;
}

static void join_prologues(Fusion *f) {
    const int *readers = count_readers(f);
    EACH (group, f->groups) {
        if (!is_product(group) || !leads(f, group))
            continue;
        Node *rows = group->anchor->operands[0]->location.base;
        NodeFacts *facts = &f->of[rows->id];
        if (ir_class(rows) == CLASS_MEMORY || facts->returned || readers[rows->id] > 1 ||
            !is_plain(f, facts->group, rows) || !is_small(f, facts->group, group) ||
            bytes_of(f->ir, rows) > MAX_STAGED_BYTES || !stays_readable(f, facts->group, group) ||
            !session_applies(f->ir->session, PASS_FUSE, rows->call))
            continue;
        facts->on_chip = true;
        take_members(f, group, group->prologue = facts->group);
    }
}

void fusion_drop_merged(Fusion *f) {
    Groups all = f->groups;
    f->groups = (Groups){0};
    EACH (group, all) {
        group->position = (int)f->groups.count;
        if (leads(f, group))
            PUSH(f->ir->arena, f->groups, group);
    }
    EACH (node, f->ir->nodes)
        if (node->op == OP_REREAD)
            f->of[node->id].group = f->of[node->operands[0]->id].group;
}

void join_products(Fusion *f) {
    join_siblings(f);
    join_prologues(f);
    fusion_drop_merged(f);
}
