/* The elements that a thread of an epilogue takes at once: a pack of a row, at the same place in
 * each of the row's parts. */
#include "daemon/compiler/fuse/body.h"
#include "daemon/compiler/gemm/gemm.h"

static const Expr *position_of(const GemmShare *share, int part, int parts) {
    const Expr *start = expr_times(expr_plus(expr_times(share->row, parts), part), share->width);
    return expr_add(start, expr_add(expr_times(share->x, GEMM_LANES), share->l));
}

static bool reads_only_its_own(const GemmShare *share, const Node *product) {
    EACH (load, share->body->scalars) {
        bool is_own = load->source != product;
        for (int part = 0; !is_own && !load->mask && part < share->parts; part++)
            is_own = load->index == position_of(share, part, share->parts);
        if (!is_own)
            return false;
    }
    return true;
}

GemmShare gemm_share(const Group *epilogue, const Node *product) {
    const Fusion *f = epilogue->body->f;
    const Expr *points = epilogue->body->rows, *products = ir_numel(f->ir, product);
    int parts = products == expr_times(points, 2) ? 2 : 1,
        own_parts = points == expr_times(products, 2) ? 2 : 1;
    int64_t width = product->sizes.at[2]->min / parts;
    if (expr_times(points, parts) != expr_times(products, own_parts) || width % GEMM_LANES)
        return (GemmShare){0};

    GemmShare share = {body_new(f, epilogue->members.at[0]),
                       parts,
                       width,
                       expr_variable(expr_mul(product->sizes.at[0], product->sizes.at[1]), 0),
                       expr_variable(ir_int(f->ir, width / GEMM_LANES), 0),
                       expr_variable(ir_int(f->ir, GEMM_LANES), USES_LANE)};
    share.body->lanes = GEMM_LANES;
    share.body->proven = own_parts == 1; /* else only its address tells which part a load wants */
    EACH (member, epilogue->members)
        for (int part = 0; part < own_parts; part++)
            if (!body_add_element(share.body, member, position_of(&share, part, own_parts)))
                return (GemmShare){0};
    return reads_only_its_own(&share, product) ? share : (GemmShare){0};
}
