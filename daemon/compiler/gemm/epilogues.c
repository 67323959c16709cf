/* Finds the group that each product could take in. The product then runs where that group did. */
#include "daemon/compiler/fuse/body.h"
#include "daemon/compiler/fuse/fuse.h"
#include "daemon/compiler/gemm/gemm.h"

enum {
    HEAVIEST = 160, /* of an epilogue, for one element */
    FARTHEST = 4,   /* groups by which a product moves, and holds on to its operands */
};

static bool reads(const Fusion *f, const Group *group, const Node *node) {
    EACH (member, group->members)
        EACH (read, f->of[member->id].reads)
            if (read == node)
                return true;
    return false;
}

static Group *find_first_reader(const Fusion *f, const Group *product) {
    for (int i = product->position + 1;
         i < (int)f->groups.count && i <= product->position + FARTHEST; i++)
        if (reads(f, f->groups.at[i], product->members.at[0]))
            return f->groups.at[i];
    return NULL;
}

/* With an assertion in the kernel, the tensor cores' instructions would run one at a time. A trial
 * could give no sound indices. */
static bool is_plain(const Fusion *f, const Group *group, const Node *product) {
    if (!group_is_kernel(group) || group->anchor || group->body->weight > HEAVIEST ||
        group_count_buffers(f, group) + (size_t)product->count >= MAX_BUFFERS)
        return false;
    bool stores = false;
    EACH (member, group->members) {
        if (scatters(member) || member->op == OP_WRITE || f->of[member->id].is_crosswise)
            return false;
        stores |= f->of[member->id].escapes;
    }
    return stores && !body_takes_indices(group->body);
}

static bool can_run_later(const Fusion *f, const Node *product) {
    EACH (read, f->of[product->id].reads)
        if (ir_input_of(read) >= 0 && f->ir->inputs.at[ir_input_of(read)]->is_written)
            return false;
    return true;
}

static bool is_large(const Fusion *f, const Node *node, const Node *product) {
    return expr_hint(ir_numel(f->ir, node)) >= expr_hint(ir_numel(f->ir, product)) / 4;
}

static EpilogueCost cost_of(const Fusion *f, const GemmShare *share, const Node *product) {
    const Body *body = share->body;
    double bytes = 0;
    EACH (scalar, body->scalars)
        if (scalar->kind == SCALAR_LOAD && is_large(f, scalar->source, product))
            bytes += dtype_info(scalar->dtype)->bytes;
    EACH (member, body->members)
        bytes += f->of[member->node->id].escapes ? dtype_info(member->node->dtype)->bytes : 0;
    return (EpilogueCost){(double)body->weight / share->parts, bytes / share->parts, share->parts};
}

static bool is_read_elsewhere(const Fusion *f, const Node *product, const Group *reader) {
    for (size_t i = (size_t)reader->position + 1; i < f->groups.count; i++)
        if (reads(f, f->groups.at[i], product))
            return true;
    return f->of[product->id].returned;
}

/* Of several products that one group reads, the last gets it. */
GemmSites gemm_find_sites(const Fusion *f) {
    Ir *ir = f->ir;
    GemmSites sites = {0};
    bool *is_taken = NEW_ARRAY(ir->arena, bool, f->groups.count);
    for (size_t i = f->groups.count; i--;) {
        Group *group = f->groups.at[i];
        const Node *product = group->members.at[0];
        if (!gemm_is_product(product))
            continue;
        GemmSite *site = NEW(ir->arena, GemmSite);
        *site = (GemmSite){group, .is_kept = true, ONLY_STORING};
        PUSH(ir->arena, sites, site);
        Group *reader =
            (gemm_needs_kernel(product) || (gemm_suits(ir, product) && gemm_can_read(ir, product)))
                ? find_first_reader(f, group)
                : NULL;
        if (!reader || is_taken[reader->position] || !is_plain(f, reader, product) ||
            !can_run_later(f, product))
            continue;
        GemmShare share = gemm_share(reader, product);
        if (!share.body)
            continue;
        EpilogueCost cost = cost_of(f, &share, product);
        if ((gemm_needs_kernel(product) &&
             !gemm_gains_by_epilogue(ir->session->target, product, cost)) ||
            !session_applies(ir->session, PASS_EPILOGUES, product->call))
            continue;
        is_taken[reader->position] = true;
        *site = (GemmSite){group, reader, is_read_elsewhere(f, product, reader), cost};
    }
    return sites;
}

Group *gemm_make_group(const Fusion *f, const GemmSite *site, const GemmTiling *tiling) {
    Arena *arena = f->ir->arena;
    Node *product = site->group->members.at[0];
    Group *group = NEW(arena, Group);
    *group = (Group){(site->epilogue ? site->epilogue : site->group)->position,
                     .anchor = product,
                     body_new(f, product),
                     .tiling = tiling,
                     site->epilogue,
                     site->is_kept};
    PUSH(arena, group->members, product);
    for (size_t i = 0; site->epilogue && i < site->epilogue->members.count; i++)
        PUSH(arena, group->members, site->epilogue->members.at[i]);
    return group;
}

void gemm_adopt(Fusion *f, const GemmSite *site, Group *group) {
    f->groups.at[group->position] = group;
    f->of[group->anchor->id].escapes = site->is_kept;
    EACH (member, group->members)
        f->of[member->id].group = group;
}
