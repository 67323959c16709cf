/* Puts the stored nodes into groups, in one walk. Groups run in the order in which they were made,
 * so a node may join any group that is no earlier than those it reads from. It tries the last of
 * those first, then groups that read what it reads. Single numbers go first, so that waiting for
 * one never parts two large nodes. */
#include "daemon/compiler/fuse/body.h"

enum {
    RECENT_GROUPS = 8,
    MAX_MEMBERS = 48,
    MAX_SCALARS = 2000,
    MAX_BUFFERS = 192, /* a kernel's parameters must fit in 4 KiB */
};

bool group_is_kernel(const Group *group) {
    return ir_class(group->members.at[0]) != CLASS_STEP;
}

static size_t count_buffers(const Fusion *f, const Group *group) {
    size_t count = 0;
    EACH (member, group->members)
        count += 1 + f->of[member->id].reads.count;
    return count;
}

/* Why the node may not join the group, or NULL. */
static const char *objection(const Fusion *f, const Group *group, const Node *node) {
    const Node *anchor = group->anchor;
    if (!group_is_kernel(group))
        return "it reads the result of a library or of PyTorch";
    if (group->members.count >= MAX_MEMBERS || group->body->scalars.count > MAX_SCALARS ||
        count_buffers(f, group) + f->of[node->id].reads.count > MAX_BUFFERS)
        return "the kernel that it follows is full";
    if (node->op == OP_SCATTER || group->members.at[0]->op == OP_SCATTER)
        return "a scatter has a kernel to itself";
    if (node->op == OP_SCAN || (anchor && anchor->op == OP_SCAN))
        return "a scan shares no kernel with other stored values";
    return anchor && node->op == OP_WRITE ? "it writes to an input after a reduction" : NULL;
}

/* NULL if it has joined, and else why not. */
static const char *try_joining(Fusion *f, Group *group, Node *node) {
    static const char misfit[] = "its loops do not fit those of the kernel that it follows";
    const char *why = objection(f, group, node);
    if (why)
        return why;
    Body *body = group->body;
    /* The members move to the node's domain, where sums of columns are banded. */
    if (needs_rows(f->p, node) &&
        (!group->anchor || reduces_rows(node) > reduces_rows(group->anchor))) {
        body = body_new(f, node);
        EACH (member, group->members)
            if (!body_add(body, member))
                return misfit;
    }
    if (!body_add(body, node))
        return misfit;
    if (!job_applies(f->p->job, PASS_FUSE, node->call)) {
        body->members.count--;
        return "that fusion is skipped";
    }
    if (body != group->body)
        group->anchor = node;
    group->body = body;
    return NULL;
}

static bool is_single(const Fusion *f, const Node *node) {
    return expr_is(ir_numel(f->p, node), 1);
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

/* A node that moves far ahead holds memory for longer, so it never passes a step to do so. */
static Group *find_group(Fusion *f, Node *node, int earliest, const char **apart) {
    if (earliest >= 0 && !(*apart = try_joining(f, f->groups.at[earliest], node)))
        return f->groups.at[earliest];
    int oldest = (int)f->groups.count - RECENT_GROUPS;
    for (int i = (int)f->groups.count - 1; i > earliest && i >= oldest; i--)
        if (shares_a_read(f, f->groups.at[i], node) && !try_joining(f, f->groups.at[i], node))
            return f->groups.at[i];
    EACH (read, f->of[node->id].reads) {
        Group *group = f->of[read->id].last_reader;
        if (group && group->position > earliest && group->position > f->last_step &&
            group->position < oldest && is_worth_sharing(f, read, node) &&
            !try_joining(f, group, node))
            return group;
    }
    return NULL;
}

static Group *new_group(Fusion *f, Node *node, const char *apart) {
    Group *group = NEW(f->p->arena, Group);
    group->position = (int)f->groups.count;
    group->apart = apart;
    if (ir_class(node) != CLASS_STEP) {
        group->anchor = needs_rows(f->p, node) ? node : NULL;
        group->body = body_new(f, node);
        if (!body_add(group->body, node))
            JOB_BUG(f->p->job, "node %%%d does not fit a kernel of its own", node->id);
    } else {
        f->last_step = group->position;
    }
    PUSH(f->p->arena, f->groups, group);
    return group;
}

/* `last_reads` has, for each input, the position of the last group that reads it. */
static void place(Fusion *f, Node *node, int *last_reads) {
    NodeFacts *facts = &f->of[node->id];
    int earliest = node->op == OP_WRITE ? last_reads[node->with.position] : -1;
    EACH (read, facts->reads)
        if (f->of[read->id].group && f->of[read->id].group->position > earliest)
            earliest = f->of[read->id].group->position;
    const char *apart = NULL;
    Group *group = ir_class(node) == CLASS_STEP ? NULL : find_group(f, node, earliest, &apart);
    facts->group = group = group ? group : new_group(f, node, apart);
    facts->escapes |= node->op == OP_WRITE;
    PUSH(f->p->arena, group->members, node);
    EACH (read, facts->reads) {
        f->of[read->id].escapes |= f->of[read->id].group != group;
        f->of[read->id].last_reader = group;
        if (read->op == OP_INPUT && last_reads[read->with.position] < group->position)
            last_reads[read->with.position] = group->position;
    }
}

static bool goes_first(const Fusion *f, const Node *node) {
    bool first = f->of[node->id].stored && is_single(f, node) && !ir_has_effect(node) &&
                 ir_class(node) != CLASS_STEP && ir_class(node) != CLASS_MEMORY;
    EACH (read, f->of[node->id].reads)
        first = first && is_single(f, read) && (read->op == OP_INPUT || f->of[read->id].group);
    return first;
}

void fuse(Fusion *f) {
    int *last_reads = NEW_ARRAY(f->p->arena, int, f->p->inputs.count);
    f->last_step = -1;
    EACH (node, f->p->nodes)
        if (goes_first(f, node))
            place(f, node, last_reads);
    EACH (node, f->p->nodes) {
        NodeFacts *facts = &f->of[node->id];
        if (ir_class(node) == CLASS_MEMORY)
            facts->group = node->count ? f->of[node->operands[0]->id].group : NULL;
        else if (facts->stored && !facts->group)
            place(f, node, last_reads);
    }
}

void fusion_verify(const Fusion *f) {
    EACH (group, f->groups) {
        EACH (member, group->members) {
            EACH (read, f->of[member->id].reads) {
                const NodeFacts *facts = &f->of[read->id];
                if (!facts->stored || (facts->group && facts->group->position > group->position) ||
                    (facts->group != group && !facts->escapes))
                    JOB_BUG(f->p->job, "%%%d reads %%%d, which is not in memory by then",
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
