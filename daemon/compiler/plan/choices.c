/* How each product is run. By default a cost model says. Under tuning the artifact lists the
 * alternatives, with a trial in which to time them, and a second request names the winners. */
#include <inttypes.h>
#include <sodium.h>
#include <string.h>

#include "common/abilities.h"
#include "daemon/compiler/gemm/gemm.h"
#include "daemon/compiler/plan/plan.h"
#include "daemon/compiler/schedule/choose.h"

enum { ALGORITHMS = 4, KEY_BYTES = 16 }; /* cuBLASLt's best guesses */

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

static bool is_tuned(const Ir *ir) {
    const Session *session = ir->session;
    return session->graph->tuning && !session->graph->deterministic && !session->options->n_skips &&
           !session->graph->n_symbols &&
           abilities_have(session->options->abilities, ABILITY_tuning);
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
    if (!is_tuned(ir) || product->op == OP_GROUPED || !is_static(product))
        return ways;
    for (int i = 0; !must_fuse && i < ALGORITHMS; i++)
        add_way(ir, &ways, (Way){NULL, i});
    for (int i = 0; may_fuse && i < GEMM_TILINGS; i++)
        add_way(ir, &ways, (Way){&gemm_tilings[i]});
    return ways;
}

static Batch *batch_of(Ir *ir, Group *group) {
    Batch *batch = NEW(ir->arena, Batch);
    PUSH(ir->arena, batch->groups, group);
    Kernel *kernel = group_is_kernel(group) ? schedule_kernel(group) : NULL;
    if (kernel) {
        share_sources(ir, &kernel, 1);
        PUSH(ir->arena, batch->kernels, kernel);
    }
    return batch;
}

/* Adds its steps to the trial's. */
static Gcd__Alternative *describe_way(const Fusion *f, const GemmSite *site, const Way *way,
                                      Batches *trial) {
    Ir *ir = f->ir;
    Gcd__Alternative *alternative = MESSAGE(ir->arena, alternative);
    Group *own = arena_copy(ir->arena, site->group, sizeof *own);
    own->algorithm = way->algorithm;
    PUSH(ir->arena, *trial,
         batch_of(ir, way->tiling ? gemm_make_group(f, site, way->tiling) : own));
    if (!way->tiling && site->epilogue)
        PUSH(ir->arena, *trial, batch_of(ir, site->epilogue));
    alternative->steps = 1 + (!way->tiling && site->epilogue);
    alternative->name = way->tiling
                            ? arena_format(ir->arena, "tiles of %d x %d, finished by %d warps",
                                           GEMM_ROWS, way->tiling->columns, way->tiling->finishers)
                            : arena_format(ir->arena, "cuBLASLt's algorithm %d%s", way->algorithm,
                                           site->epilogue ? ", and a kernel" : "");
    return alternative;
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

/* Of all that the times depend on, and nothing else, so that layers and models share it. */
static char *make_key(const Ir *ir, const Node *product, const char *subject, Batches trial) {
    const Graph *graph = ir->session->graph;
    Text text = text_new(ir->arena);
    text_add(&text, "%s %d%d%d%d", subject, graph->tf32, graph->reduced_precision_sums,
             graph->f16_accumulation, graph->no_f16_split_k || graph->no_bf16_split_k);
    for (int i = 0; i < product->count; i++)
        text_put(&text, dims_text(ir->arena, &product->operands[i]->location.strides));
    EACH (batch, trial)
        text_put(&text,
                 batch->kernels.count ? kernel_source(ir->arena, batch->kernels.at[0], 0) : ";");
    uint8_t digest[KEY_BYTES];
    crypto_generichash(digest, sizeof digest, (const uint8_t *)text.data, text.length, NULL, 0);
    return sodium_bin2hex(NEW_ARRAY(ir->arena, char, 2 * KEY_BYTES + 1), 2 * KEY_BYTES + 1, digest,
                          KEY_BYTES);
}

static void offer(const Fusion *f, Assembly *assembly, const GemmSite *site, Ways ways) {
    Ir *ir = f->ir;
    Artifact *artifact = assembly->artifact;
    const Node *product = site->group->members.at[0];
    Gcd__Choice *choice = MESSAGE(ir->arena, choice);
    Batches trial = {0};
    EACH (way, ways)
        ADD(ir->arena, choice, alternatives, describe_way(f, site, way, &trial));
    choice->subject = describe_product(ir, product);
    choice->key = make_key(ir, product, choice->subject, trial);
    uint32_t number = 0;
    while (number < artifact->n_choices && strcmp(artifact->choices[number]->key, choice->key) != 0)
        number++;
    ADD(ir->arena, artifact, sites, number);
    if (number == artifact->n_choices) {
        choice->trial = make_trial(f, assembly, trial);
        ADD(ir->arena, artifact, choices, choice);
    }
}

/* Picks that are too few or too large go round. */
static const Way *choose_way(const Fusion *f, Assembly *assembly, const GemmSite *site) {
    const Options *options = f->ir->session->options;
    Ways ways = list_ways(f->ir, site);
    if (ways.count > 1 && options->n_picks)
        return ways.at[options->picks[assembly->picked++ % options->n_picks] % ways.count];
    if (ways.count > 1)
        offer(f, assembly, site, ways);
    return ways.at[0];
}

void choose_products(Fusion *f, Assembly *assembly) {
    GemmSites sites = gemm_find_sites(f);
    Ways ways = {0};
    EACH (site, sites)
        PUSH(f->ir->arena, ways, (Way *)choose_way(f, assembly, site));
    EACH (site, sites) {
        const Way *way = ways.at[site_at];
        site->group->algorithm = way->algorithm;
        if (way->tiling)
            gemm_adopt(f, site, gemm_make_group(f, site, way->tiling));
    }
    fusion_drop_merged(f);
}
