/* A thin product, with its siblings and its prologue. kernels/product.cuh has the main loop. */
#include <inttypes.h>

#include "daemon/compiler/emit/reader.h"
#include "daemon/compiler/schedule/schedule.h"

enum {
    PAIRS = 8,        /* of columns, for each block */
    QUAD = 4,         /* threads that read neighbouring steps of one column */
    HELD_BYTES = 256, /* of weights that a thread has on their way */
    SHORT_SUM = 512,
    LONG_SUM = 4096,
    RESIDENT_THREADS = 512, /* which leaves each 128 registers */
    LEAST_LANES = 4,
    MOST_LANES = 32,
    MOST_UNROLLED = 128, /* lanes times depth */
    MOST_CHUNKS = 8,
    PREFETCHING_BLOCKS = 8,
};

static bool accepts(const Group *group, int most_lanes) {
    (void)most_lanes;
    return group->anchor && group->anchor->op == OP_PRODUCT;
}

static int64_t length_of(const Node *product) {
    return product->operands[0]->sizes.at[2]->min;
}

static int64_t count_pairs(const Node *product) {
    return (product->sizes.at[2]->min + 1) / 2;
}

static int64_t count_blocks(const Node *product) {
    return (count_pairs(product) + PAIRS - 1) / PAIRS;
}

/* Measured on an H200. Where a processor runs many blocks in turn, small ones leave shorter gaps in
 * its loads. Where it has one block for a long sum, that needs all the loads in flight it can get.
 */
static Geometry plan(const Group *group, int most_lanes) {
    (void)most_lanes;
    const Node *product = group->anchor;
    int64_t blocks = count_blocks(product),
            processors = group->body->f->ir->session->target->processors;
    Geometry g = geometry_with_lanes_across(group->body, 1);
    bool is_small = length_of(product) <= SHORT_SUM || blocks > 4 * processors;
    g.across = WARP * (is_small                                                ? 4
                       : length_of(product) > LONG_SUM && blocks <= processors ? 16
                                                                               : 8);
    return g;
}

/* The prologue's own schedule, fitted to the product's block. */
static Geometry plan_prologue(const Group *group, const Schedule *schedule, int threads) {
    Geometry g = schedule->plan(group, MAX_LANES);
    int teams = schedule_power_of_two(g.rows->max, 1, threads / WARP);
    g.along = group->anchor ? schedule_power_of_two(g.steps->max, 1, threads / teams) : 1;
    g.across = threads / g.along;
    int64_t chunks = (g.steps->max + g.along - 1) / g.along;
    g.unrolled = g.chunks = group->anchor && chunks <= MOST_CHUNKS ? (int)chunks : 0;
    return g;
}

/* A norm's weights would otherwise be sought in memory only after the wait. */
static void prefetch_inputs(Emitter *e, const Group *prologue) {
    int64_t most = (int64_t)e->geometry.across * 128;
    Table seen = {0};
    EACH (member, prologue->members) {
        EACH (read, e->body->f->of[member->id].reads) {
            void **slot = table_slot(e->ir->arena, &seen, &read, sizeof(Node *));
            const Expr *span = dims_span(e->ir->algebra, &read->sizes, &read->strides);
            if (!*slot && read->op == OP_INPUT &&
                span->max <= most / dtype_info(read->dtype)->bytes)
                line(e, "if (block < %d) prefetch_tensor(%s, %s);", PREFETCHING_BLOCKS,
                     spell_buffer(e, read, false, false), spell_index(e, span));
            *slot = read;
        }
    }
}

static void define_prologue(Emitter *e, const Group *prologue) {
    const Node *rows = e->group->anchor->operands[0]->location.base;
    const Schedule *schedule = prologue->anchor ? &SCHEDULE_ROW : &SCHEDULE_POINTWISE;
    if (e->kernel->overlaps)
        prefetch_inputs(e, prologue);
    line(e, "alignas(16) __shared__ %s staged[%" PRId64 "];", spell_stored_type(rows->dtype),
         dims_span(e->ir->algebra, &rows->sizes, &rows->strides)->max);
    line(e, "const auto prologue_block = [&](index block) {");
    const Expr *blocks = schedule->emit(
        emitter_for_group(e, prologue, plan_prologue(prologue, schedule, e->geometry.across)));
    line(e, "};");
    line(e, "const auto prologue = [&] {");
    line(e, "for (index i = 0; i < %s; i++) prologue_block(i);", spell_index(e, blocks));
    line(e, "barrier();");
    line(e, "};");
}

static const Expr *first_of_step(Emitter *e, const Node *product, int lanes) {
    const Expr *steps = ir_int(e->ir, length_of(product) / lanes);
    return expr_times(emitter_name(e, "step", expr_variable(steps, 0)), lanes);
}

static Reader *read_weights(Emitter *e, const Pairs *p, int lanes) {
    const Expr *zero = ir_int(e->ir, 0), *k = first_of_step(e, p->product, lanes);
    Dims starts[] = {DIMS(zero, k, p->columns[0]), DIMS(zero, k, p->columns[1])};
    return reader_of_runs(
        e, (Runs){p->product->operands[1], starts, 2, 1, lanes, .is_read_once = true});
}

static Reader *read_activations(Emitter *e, const Pairs *p, int lanes) {
    Dims start = DIMS(ir_int(e->ir, 0), p->token, first_of_step(e, p->product, lanes));
    return reader_of_runs(e, (Runs){p->product->operands[0], &start, 1, 2, lanes});
}

/* As many weights as lie in about 16 bytes, with their scales. */
static int count_lanes(Emitter *e, const Pairs *p) {
    int lanes = LEAST_LANES;
    while (lanes < MOST_LANES && length_of(p->product) % (2 * lanes) == 0 &&
           reader_count_bytes(read_weights(e, p, 2 * lanes)) < 2 * 2 * ALIGNMENT)
        lanes *= 2;
    return lanes;
}

/* As few turns as the registers allow, all equally full. */
static int choose_depth(const Node *product, const Reader *weights, int lanes, int warps) {
    int64_t steps = length_of(product) / lanes, tokens = product->sizes.at[1]->max;
    int64_t work = product->operands[0]->dtype == F32 ? lanes * tokens : lanes;
    int most = schedule_power_of_two(MOST_UNROLLED / work, 1, MOST_UNROLLED);
    while (most > 1 && most * reader_count_bytes(weights) > HELD_BYTES)
        most /= 2;
    int64_t each = (steps - 1) / ((int64_t)warps * QUAD) + 1, turns = (each - 1) / most + 1;
    return (int)((each - 1) / turns + 1);
}

/* Defines the variables of the pair that is number `which` in the block. */
static void define_pair(Emitter *e, const Pairs *p, const char *which) {
    line(e, "const index pair = minimum<index>(first_pair + %s, %" PRId64 ");", which,
         count_pairs(p->product) - 1);
    line(e, "const index run = pair / %" PRId64 ", offset = pair %% %" PRId64 ";", p->distance,
         p->distance);
}

static void define_operands(Emitter *e, const Pairs *p, Reader *weights, Reader *activations) {
    line(e, "struct Held {%s };", reader_fields(weights));
    line(e, "const auto fetch = [&](index step) {");
    define_pair(e, p, "threadIdx.x % 32 / 4");
    line(e, "Held held;");
    reader_emit_fetches(weights, false);
    line(e, "return held;");
    line(e, "};");
    line(e, "const auto weights = [&](const Held &held, index step) {");
    define_pair(e, p, "threadIdx.x % 32 / 4");
    reader_forget_scalars(weights);
    reader_emit_results(weights);
    line(e, "};");
    line(e, "const auto activations = [&](index token, index step) {");
    reader_emit_function(activations);
    line(e, "};");
}

static void emit_product(Emitter *e, Body *body) {
    const Pairs *p = body->pairs;
    const Expr *tokens = p->product->sizes.at[1];
    emitter_name(e, "token", p->token);
    emitter_name(e, "run", p->run);
    emitter_name(e, "offset", p->offset);
    int lanes = count_lanes(e, p), warps = e->geometry.across / WARP;
    int64_t steps = length_of(p->product) / lanes;
    Reader *weights = read_weights(e, p, lanes), *epilogue = reader_of_members(e, body);
    define_operands(e, p, weights, read_activations(e, p, lanes));
    line(e, "ThinProduct<%s, %d, %d, %d, %" PRId64 ", %" PRId64 ", Held> product;",
         spell_stored_type(p->product->operands[0]->dtype), warps,
         choose_depth(p->product, weights, lanes, warps), lanes, steps, tokens->max);

    line(e, "const index tokens = %s, token = minimum<index>(threadIdx.x / %d, tokens - 1);",
         spell_index(e, tokens), PAIRS);
    define_pair(e, p, "threadIdx.x % 8");
    line(e, "struct {%s } held;", reader_fields(epilogue));
    if (reader_is_early(weights))
        line(e, "product.start(fetch);");
    reader_emit_fetches(epilogue, true);
    emit_wait(e);
    if (e->group->prologue)
        line(e, "prologue();");
    if (!reader_is_early(weights)) /* they may be what the prologue makes */
        line(e, "product.start(fetch);");
    reader_emit_fetches(epilogue, false);
    line(e, "const Sums sums = product.finish(tokens, fetch, weights, activations);");
    line(e, "if (threadIdx.x != token * %d + pair - first_pair) return;", PAIRS);
    reader_emit_results(epilogue);
}

static const Expr *emit(Emitter *e) {
    const Group *group = e->group;
    e->kernel->headers[0] = "product.cuh";
    e->kernel->resident = RESIDENT_THREADS / e->geometry.across;
    e->in_lanes = true;
    if (group->prologue)
        define_prologue(e, group->prologue);
    int64_t blocks = 0;
    for (size_t i = 0; i <= group->siblings.count; i++) {
        Body *body = (i ? group->siblings.at[i - 1] : group)->body;
        int64_t first = blocks;
        blocks += count_blocks(body->pairs->product);
        if (group->siblings.count)
            line(e, i ? "} else if (block < %" PRId64 ") {" : "if (block < %" PRId64 ") {", blocks);
        line(e, "const index first_pair = (block - %" PRId64 ") * %d;", first, PAIRS);
        emit_product(e, body);
    }
    if (group->siblings.count)
        line(e, "}");
    return ir_int(e->ir, blocks);
}

const Schedule SCHEDULE_PRODUCT = {accepts, plan, emit};
