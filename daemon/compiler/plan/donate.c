/* A kernel may store a result over an operand that nothing reads afterwards, if each thread reads
 * just the elements that it then replaces. Its loads can then no longer pass its stores, so this is
 * done only where it lowers the plan's peak of memory. */
#include "daemon/compiler/fuse/body.h"
#include "daemon/compiler/plan/plan.h"

enum { LEAST_BYTES = 64 << 10 }; /* a smaller result is better off sharing a launch */

typedef struct {
    const Fusion *f;
    int *last_read;    /* by node id: a group's position */
    bool *may_be_kept; /* likewise: by an opaque step, or because it is another tensor's memory */
    bool *is_promised; /* likewise */
    double *live;      /* bytes, by position */
} Survey;

static const Expr *span_of(const Ir *ir, const Node *node) {
    return dims_span(ir->algebra, &node->sizes, &node->strides);
}

static double bytes_of(const Ir *ir, const Node *node) {
    return (double)expr_hint(span_of(ir, node)) * dtype_info(node->dtype)->bytes;
}

static void find_last_reads(Survey *s) {
    EACH (group, s->f->groups) {
        EACH (member, group->members) {
            EACH (read, s->f->of[member->id].reads) {
                s->last_read[read->id] = group->position;
                s->may_be_kept[read->id] |=
                    member->op == OP_OPAQUE || read->op == OP_MUTATED ||
                    (read->op == OP_RESULT && read->operands[0]->op == OP_OPAQUE);
            }
        }
    }
}

/* Backward frees its inputs. */
static void add_up_lives(Survey *s) {
    const Ir *ir = s->f->ir;
    size_t end = s->f->groups.count;
    EACH (node, ir->nodes) {
        const NodeFacts *facts = &s->f->of[node->id];
        bool is_freed_input = node->op == OP_INPUT && ir->is_backward;
        if (!is_freed_input && (!facts->escapes || !facts->group || ir_input_of(node) >= 0))
            continue;
        s->live[is_freed_input ? 0 : facts->group->position] += bytes_of(ir, node);
        s->live[facts->returned ? end : (size_t)s->last_read[node->id] + 1] -= bytes_of(ir, node);
    }
    for (size_t i = 1; i < end; i++)
        s->live[i] += s->live[i - 1];
}

static bool reads_only_at(const Body *body, const Node *operand, const Expr *address) {
    EACH (scalar, body->scalars)
        if (scalar->source == operand && scalar->index != address)
            return false;
    return true;
}

static bool is_multiplied(const Fusion *f, const Group *group, const Node *operand) {
    for (size_t i = 0; group->tiling && i < f->of[group->anchor->id].reads.count; i++)
        if (f->of[group->anchor->id].reads.at[i] == operand)
            return true;
    return false;
}

/* No later phase may load the operand again, and no other thread of a team. */
static bool is_stored_last(const Body *body, const Member *member) {
    const Node *node = member->node;
    return body->f->of[node->id].escapes && !member->is_term && !scatters(node) &&
           node->op != OP_WRITE &&
           (!body->anchor || (body->anchor->op == OP_REDUCE && member->per_point &&
                              member->value->phase + 1 >= body->phases));
}

/* Threads past the last row work on another, and so may read results. As floats those do no harm.
 */
static Node *find_donor(const Survey *s, const Group *group, const Body *body,
                        const Member *member) {
    const Fusion *f = s->f;
    const Node *node = member->node;
    if (!dtype_is_float(node->dtype) || bytes_of(f->ir, node) < LEAST_BYTES ||
        !is_stored_last(body, member))
        return NULL;
    EACH (other, group->members) {
        EACH (read, f->of[other->id].reads) {
            const NodeFacts *facts = &f->of[read->id];
            if (s->last_read[read->id] == group->position && facts->group != group &&
                !facts->returned && ir_input_of(read) < 0 && !s->may_be_kept[read->id] &&
                !s->is_promised[read->id] && read->dtype == node->dtype &&
                span_of(f->ir, read) == span_of(f->ir, node) &&
                reads_only_at(body, read, member->address) && !is_multiplied(f, group, read))
                return read;
        }
    }
    return NULL;
}

/* Returns the peak that there would be if all were taken. */
static double offer_donors(Survey *s, Node **offers) {
    double peak = 0;
    EACH (group, s->f->groups) {
        double live = s->live[group->position];
        const Group *own = group->epilogue ? group->epilogue : group;
        for (size_t i = 0;
             group_is_kernel(own) && !group_has_matrix(own) && i < own->body->members.count; i++) {
            const Member *member = own->body->members.at[i];
            Node *donor = offers[member->node->id] = find_donor(s, group, own->body, member);
            if (donor) {
                s->is_promised[donor->id] = true;
                live -= bytes_of(s->f->ir, donor);
            }
        }
        peak = live > peak ? live : peak;
    }
    return peak;
}

void choose_donors(const Fusion *f) {
    Ir *ir = f->ir;
    size_t count = ir->nodes.count;
    Survey s = {f, NEW_ARRAY(ir->arena, int, count), NEW_ARRAY(ir->arena, bool, count),
                NEW_ARRAY(ir->arena, bool, count),
                NEW_ARRAY(ir->arena, double, f->groups.count + 2)};
    Node **offers = NEW_ARRAY(ir->arena, Node *, count);
    find_last_reads(&s);
    add_up_lives(&s);
    double peak = offer_donors(&s, offers);
    EACH (group, f->groups) {
        EACH (member, group->members) {
            if (!offers[member->id] || s.live[group->position] <= peak ||
                !session_applies(ir->session, PASS_DONATE, member->call))
                continue;
            f->of[member->id].donor = offers[member->id];
            group->has_donor = true;
            s.live[group->position] -= bytes_of(ir, member);
        }
    }
}
