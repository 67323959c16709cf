/* Puts the stored nodes into groups, in one walk. Groups run in the order in which they were made,
 * so a node may join any group that is no earlier than those it reads from. It tries the last of
 * those first, then groups that read what it reads. Single numbers go first, so that waiting for
 * one never parts two large nodes. */
#include "daemon/compiler/fuse/fuse.h"

#include <string.h>

#include "daemon/compiler/fuse/body.h"
#include "daemon/compiler/fuse/weight.h"

enum {
    RECENT_GROUPS = 8,
    MAX_MEMBERS = 48,
    MAX_SCALARS = 2000,
};

bool group_is_kernel(const Group *group) {
    return group->tiling || ir_class(group->members.at[0]) != CLASS_STEP;
}

size_t group_count_buffers(const Fusion *f, const Group *group) {
    size_t count = 0;
    EACH (member, group->members)
        count += 1 + f->of[member->id].reads.count;
    return count;
}

/* A row that does not stay on chip is computed afresh in each phase. */
static bool is_too_heavy(const Body *body) {
    bool stays = expr_is_constant(body->length) && body->length->min <= LONGEST_ON_CHIP;
    return body->weight * (stays ? 1 : body->phases) > MAX_WEIGHT;
}

static bool follows_a_write(const Fusion *f, const Group *group, const Node *node) {
    EACH (member, group->members) {
        if (member->op != OP_WRITE)
            continue;
        if (ir_input_of(node) == ir_input_of(member))
            return true;
        EACH (read, f->of[node->id].reads)
            if (ir_input_of(read) == ir_input_of(member))
                return true;
    }
    return false;
}

/* Why the node may not join the group, or NULL. */
static const char *objection(const Fusion *f, const Group *group, const Node *node) {
    const Node *anchor = group->anchor;
    if (!group_is_kernel(group))
        return "it reads the result of a product, a library or PyTorch";
    if (anchor && (anchor->op == OP_ATTEND || anchor->op == OP_FLASH))
        return "attention has a kernel to itself";
    if (group->members.count >= MAX_MEMBERS || group->body->scalars.count > MAX_SCALARS ||
        is_too_heavy(group->body) ||
        group_count_buffers(f, group) + f->of[node->id].reads.count > MAX_BUFFERS)
        return "the kernel that it follows is full";
    if (scatters(node) || scatters(group->members.at[0]))
        return "a scatter has a kernel to itself";
    if (fills_rows(node) || (anchor && fills_rows(anchor)))
        return "a scan or a sort shares no kernel with other stored values";
    return follows_a_write(f, group, node) ? "the kernel that it follows writes to its input"
                                           : NULL;
}

/* The group's body, or another, with the node as its last member. NULL if it does not fit. */
static Body *with_node(const Fusion *f, const Group *group, Node *node) {
    Body *body = group->body;
    if (body->pairs)
        return pairs_add(body, node);
    /* The members move to the node's domain, where a schedule may adopt the sums of columns. */
    if (needs_rows(f->ir, node) &&
        (!group->anchor || reduces_rows(node) > reduces_rows(group->anchor))) {
        body = body_new(f, node);
        EACH (member, group->members)
            if (!body_add(body, member))
                return NULL;
    }
    return body_add(body, node) ? body : NULL;
}

/* NULL if it has joined, and else why not. */
static const char *try_joining(Fusion *f, Group *group, Node *node) {
    static const char misfit[] = "its loops do not fit those of the kernel that it follows";
    const char *why = objection(f, group, node);
    if (why)
        return why;
    Body *body = with_node(f, group, node);
    if (!body)
        return misfit;
    if (!session_applies(f->ir->session, PASS_FUSE, node->call)) {
        body->members.count--;
        return "that fusion is skipped";
    }
    if (body != group->body && !body->pairs)
        group->anchor = node;
    group->body = body;
    return NULL;
}

static const char *try_following(Fusion *f, Group *source, Node *node) {
    f->of[node->id].is_crosswise = fusion_copies_crosswise(f, source, node);
    const char *why = try_joining(f, source, node);
    f->of[node->id].is_crosswise &= !why;
    return why;
}

static bool is_single(const Fusion *f, const Node *node) {
    return expr_is(ir_numel(f->ir, node), 1);
}

/* That two large nodes read one number is no reason to join them. */
static bool is_worth_sharing(const Fusion *f, const Node *read, const Node *node) {
    return !is_single(f, read) || is_single(f, node);
}

static bool shares_a_read(const Fusion *f, const Group *group, const Node *node) {
    EACH (member, group->members)
        EACH (theirs, f->of[member->id].reads)
            EACH (ours, f->of[node->id].reads)
                if (theirs == ours && is_worth_sharing(f, ours, node))
                    return true;
    return false;
}

static bool joins_as_sibling(Fusion *f, Group *group, Node *node) {
    return !fusion_spoils_tiles(f, group, node) && !fusion_reads_the_other_way(f, group, node) &&
           !try_joining(f, group, node);
}

/* A node that moves far ahead holds memory for longer, so it never passes a step to do so. */
static Group *find_group(Fusion *f, Node *node, int earliest, const char **apart) {
    Group *source = earliest >= 0 ? f->groups.at[earliest] : NULL;
    if (source && !source->anchor && source->members.count > 1 &&
        fusion_spoils_tiles(f, source, node))
        *apart = "the kernel that it follows transposes";
    else if (source && !(*apart = try_following(f, source, node)))
        return source;
    int oldest = (int)f->groups.count - RECENT_GROUPS;
    for (int i = (int)f->groups.count - 1; i > earliest && i >= oldest; i--)
        if (shares_a_read(f, f->groups.at[i], node) && joins_as_sibling(f, f->groups.at[i], node))
            return f->groups.at[i];
    EACH (read, f->of[node->id].reads) {
        Group *group = f->of[read->id].last_reader;
        if (group && group->position > earliest && group->position > f->last_step &&
            group->position < oldest && is_worth_sharing(f, read, node) &&
            joins_as_sibling(f, group, node))
            return group;
    }
    return NULL;
}

static Group *new_group(Fusion *f, Node *node, const char *apart) {
    Group *group = NEW(f->ir->arena, Group);
    group->position = (int)f->groups.count;
    group->apart = apart;
    if (ir_class(node) == CLASS_MATRIX) {
        group->anchor = node;
        group->body = node->op == OP_PRODUCT ? pairs_new(f, node) : body_new(f, node);
    } else if (ir_class(node) != CLASS_STEP) {
        group->anchor = needs_rows(f->ir, node) ? node : NULL;
        group->body = body_new(f, node);
        if (!body_add(group->body, node))
            COMPILER_BUG(f->ir->session, "node %%%d does not fit a kernel of its own", node->id);
    } else {
        f->last_step = group->position;
    }
    PUSH(f->ir->arena, f->groups, group);
    return group;
}

static void note_access(const Node *node, int position, int *last_accesses) {
    int input = ir_input_of(node);
    if (input >= 0 && last_accesses[input] < position)
        last_accesses[input] = position;
}

void fusion_note_accesses(const Fusion *f, const Node *member, int *last_accesses) {
    int position = f->of[member->id].group->position;
    note_access(member, position, last_accesses);
    EACH (read, f->of[member->id].reads)
        note_access(read, position, last_accesses);
}

static int find_earliest(const Fusion *f, const Node *node, const int *last_accesses) {
    const NodeFacts *facts = &f->of[node->id];
    int earliest = node->op == OP_WRITE ? last_accesses[node->with.position] : -1;
    EACH (read, facts->reads) {
        const Group *source = f->of[read->id].group;
        if (source && source != facts->group && source->position > earliest)
            earliest = source->position;
    }
    return earliest;
}

bool fusion_may_run_at(const Fusion *f, const Group *group, int position, const int *accesses) {
    EACH (member, group->members)
        if (position <= find_earliest(f, member, accesses))
            return false;
    return true;
}

int *fusion_new_accesses(const Fusion *f) {
    int *accesses = NEW_ARRAY(f->ir->arena, int, f->ir->inputs.count);
    return memset(accesses, -1, f->ir->inputs.count * sizeof *accesses);
}

static void place(Fusion *f, Node *node, int *last_accesses) {
    NodeFacts *facts = &f->of[node->id];
    int earliest = find_earliest(f, node, last_accesses);
    const char *apart = NULL;
    bool leads = ir_class(node) == CLASS_STEP || ir_class(node) == CLASS_MATRIX;
    Group *group = leads ? NULL : find_group(f, node, earliest, &apart);
    facts->group = group = group ? group : new_group(f, node, apart);
    facts->escapes |= node->op == OP_WRITE;
    PUSH(f->ir->arena, group->members, node);
    EACH (read, facts->reads) {
        f->of[read->id].escapes |= f->of[read->id].group != group;
        f->of[read->id].last_reader = group;
    }
    fusion_note_accesses(f, node, last_accesses);
}

static bool goes_first(const Fusion *f, const Node *node) {
    bool first = f->of[node->id].stored && is_single(f, node) && !ir_has_effect(node) &&
                 ir_class(node) != CLASS_STEP && ir_class(node) != CLASS_MEMORY;
    EACH (read, f->of[node->id].reads)
        first = first && is_single(f, read) && (read->op == OP_INPUT || f->of[read->id].group);
    return first;
}

void fuse(Fusion *f, Adoption *adopt) {
    int *last_accesses = fusion_new_accesses(f);
    f->last_step = -1;
    f->adopt = adopt;
    EACH (node, f->ir->nodes)
        if (goes_first(f, node))
            place(f, node, last_accesses);
    EACH (node, f->ir->nodes) {
        NodeFacts *facts = &f->of[node->id];
        if (ir_class(node) == CLASS_MEMORY)
            facts->group = node->count ? f->of[node->operands[0]->id].group : NULL;
        else if (facts->stored && !facts->group)
            place(f, node, last_accesses);
    }
}

void fusion_verify(const Fusion *f) {
    EACH (group, f->groups) {
        EACH (member, group->members) {
            EACH (read, f->of[member->id].reads) {
                const NodeFacts *facts = &f->of[read->id];
                if (!facts->stored || (facts->group && facts->group->position > group->position) ||
                    (facts->group != group && !facts->escapes))
                    COMPILER_BUG(f->ir->session, "%%%d reads %%%d, which is not in memory by then",
                                 member->id, read->id);
            }
        }
    }
}

void fusion_print(Text *text, const Fusion *f) {
    EACH (group, f->groups) {
        text_add(text, "%s %d\n", group_is_kernel(group) ? "kernel" : "step", group->position);
        EACH (member, group->members) {
            text_put(text, "  ");
            ir_print_node(text, member);
            text_put(text,
                     f->of[member->id].escapes ? "  # reads" : "  # stays in registers; reads");
            EACH (read, f->of[member->id].reads)
                text_add(text, " %%%d", read->id);
            text_put(text, "\n");
        }
    }
}
