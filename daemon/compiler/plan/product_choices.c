/* How each product is run: by one of cuBLASLt's algorithms, or in tiles of some size. */
#include <inttypes.h>

#include "daemon/compiler/gemm/gemm.h"
#include "daemon/compiler/plan/choices.h"

enum { ALGORITHMS = 4 }; /* cuBLASLt's best guesses */

typedef struct {
    const GemmTiling *tiling; /* NULL for cuBLASLt */
    int algorithm;
} Way;

typedef LIST(Way *) Ways;

static bool is_static(const Node *product) {
    bool is = true;
    for (int i = 0; i < product->count; i++) {
        const Node *x = product->operands[i];
        for (int d = 0; d < x->sizes.rank; d++)
            is &= expr_is_constant(x->sizes.at[d]) && x->sizes.at[d]->min > 0;
    }
    return is;
}

static void add_way(const Ir *ir, Ways *ways, Way way) {
    if (!ways->count || ways->at[0]->tiling != way.tiling || way.algorithm)
        PUSH(ir->arena, *ways, arena_copy(ir->arena, &way, sizeof way));
}

/* The cost model's comes first. A trial could not give a grouped product likely groups. */
static Ways list_ways(const Ir *ir, const GemmSite *site) {
    const Node *product = site->group->members.at[0];
    bool must_fuse = gemm_needs_kernel(product), may_fuse = must_fuse || site->epilogue;
    const GemmTiling *best =
        may_fuse ? gemm_best_tiling(ir->session->target, product, site->cost) : NULL;
    bool fuses =
        must_fuse || (best && gemm_beats_library(ir->session->target, product, site->cost));
    Ways ways = {0};
    add_way(ir, &ways, (Way){fuses ? best : NULL});
    if (!choices_are_tuned(ir) || product->op == OP_GROUPED || !is_static(product))
        return ways;
    for (int i = 0; !must_fuse && i < ALGORITHMS; i++)
        add_way(ir, &ways, (Way){NULL, i});
    for (int i = 0; may_fuse && i < GEMM_TILINGS; i++)
        if (gemm_tiling_fits(&gemm_tilings[i], site->cost))
            add_way(ir, &ways, (Way){&gemm_tilings[i]});
    return ways;
}

static void offer_way(const Fusion *f, Offer *offer, const GemmSite *site, const Way *way) {
    Ir *ir = f->ir;
    if (way->tiling) {
        const char *name = arena_format(ir->arena, "tiles of %d x %d, finished by %d warps",
                                        GEMM_ROWS, way->tiling->columns, way->tiling->finishers);
        offer_add(ir, offer, name, offer_make_step(ir, gemm_make_group(f, site, way->tiling)),
                  NULL);
        return;
    }
    Group *own = arena_copy(ir->arena, site->group, sizeof *own);
    own->algorithm = way->algorithm;
    const char *name = arena_format(ir->arena, "cuBLASLt's algorithm %d%s", way->algorithm,
                                    site->epilogue ? ", and a kernel" : "");
    offer_add(ir, offer, name, offer_make_step(ir, own),
              site->epilogue ? offer_make_step(ir, site->epilogue) : NULL);
}

static char *describe_product(const Ir *ir, const Node *product) {
    Text text = text_new(ir->arena);
    text_add(&text, "%s%s", dtype_info(product->dtype)->name,
             dims_text(ir->arena, &product->sizes));
    for (int i = 0; i + 1 < product->count; i += 2)
        text_add(&text, "%s %" PRId64, i ? " +" : ", sums of",
                 product->operands[i]->sizes.at[2]->min);
    return text.data;
}

static const char *list_facts(const Ir *ir, const Node *product) {
    const Graph *graph = ir->session->graph;
    Text text = text_new(ir->arena);
    text_add(&text, "%d%d%d%d", graph->tf32, graph->reduced_precision_sums, graph->f16_accumulation,
             graph->no_f16_split_k || graph->no_bf16_split_k);
    for (int i = 0; i < product->count; i++)
        text_put(&text, dims_text(ir->arena, &product->operands[i]->location.strides));
    return text.data;
}

static Way *choose_way(const Fusion *f, Assembly *assembly, const GemmSite *site) {
    const Node *product = site->group->members.at[0];
    Ways ways = list_ways(f->ir, site);
    if (ways.count == 1)
        return ways.at[0];
    if (f->ir->session->options->n_picks) /* an offer would emit every way */
        return ways.at[choices_take_pick(f->ir, assembly, ways.count)];
    Offer offer = offer_new(f->ir, describe_product(f->ir, product), list_facts(f->ir, product));
    EACH (way, ways)
        offer_way(f, &offer, site, way);
    return ways.at[offer_settle(f, assembly, offer)];
}

void choose_products(Fusion *f, Assembly *assembly) {
    GemmSites sites = gemm_find_sites(f);
    Ways ways = {0};
    EACH (site, sites)
        PUSH(f->ir->arena, ways, choose_way(f, assembly, site));
    EACH (site, sites) {
        const Way *way = ways.at[site_at];
        site->group->algorithm = way->algorithm;
        if (site->epilogue)
            site->epilogue->follows_product = true;
        if (way->tiling)
            gemm_adopt(f, site, gemm_make_group(f, site, way->tiling));
    }
    fusion_drop_merged(f);
}
