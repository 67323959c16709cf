/* A matrix product with its epilogue. kernels/gemm.cuh has the main loop. */
#include "daemon/compiler/gemm/gemm.h"

#include <inttypes.h>

#include "daemon/compiler/schedule/schedule.h"

enum {
    OTHER_WARPS = 9,  /* than those that finish */
    HELD_BYTES = 128, /* that a thread has on their way */
    MOST_AHEAD = 4,
};

static bool accepts(const Group *group, int most_lanes) {
    (void)most_lanes;
    return group->tiling;
}

static Geometry plan(const Group *group, int most_lanes) {
    (void)most_lanes;
    Geometry g = geometry_with_lanes_across(group->body, 1);
    g.across = WARP * (OTHER_WARPS + group->tiling->finishers);
    return g;
}

/* The operand as it lies. `lines` are the rows or columns of the result that a tile has. */
static const char *spell_operand(Emitter *e, int position, int lines) {
    const Node *x = e->group->anchor->operands[position];
    int inner = gemm_is_transposed(e->group->anchor, position) ? 1 : 2, outer = 3 - inner;
    const Expr *one = ir_int(e->ir, 1);
    Node *matrix = arena_copy(e->ir->arena, x, sizeof *x);
    matrix->sizes = DIMS(one, x->sizes.at[0], x->sizes.at[outer], x->sizes.at[inner]);
    matrix->location.strides =
        DIMS(one, x->location.strides.at[0], x->location.strides.at[outer], one);
    return spell_tensor_map(e, matrix, outer == 1 + position % 2 ? lines : GEMM_DEPTH);
}

static void begin_finishing(Emitter *e) {
    line(e, "return [=](const Products *products) {");
}

/* Only a load from the second part starts past element 0. */
static void take_products(Emitter *e, const Node *product) {
    begin_finishing(e);
    EACH (load, e->body->scalars)
        if (load->source == product)
            line(e, "const auto &%s_pack = products[%d];", spell_name(e, load),
                 load->index->min > 0);
}

/* Returns the bytes that its loads hold. */
static int emit_share(Emitter *e, const GemmShare *share) {
    const Group *group = e->group;
    Geometry g = geometry_with_lanes_across(group->body, GEMM_LANES);
    g.x = share->x;
    g.l = share->l;
    emitter_name(e, "row", share->row);
    Emitter *own = emitter_for_points(e, group->epilogue, g, share->body);
    emit_work(own, &own->phases.at[0]->once,
              &(Access){"live", .given = group->anchor, take_products});
    EACH (node, own->body->visited)
        body_visit(e->body, node);
    int bytes = 0;
    EACH (scalar, own->body->scalars)
        if (scalar->kind == SCALAR_LOAD && scalar->source != group->anchor &&
            (scalar->uses & USES_LANE))
            bytes += GEMM_LANES * dtype_info(scalar->dtype)->bytes;
    return bytes;
}

static int define_epilogue(Emitter *e, const GemmShare *share) {
    Node *product = e->group->anchor;
    int held_bytes = 0;
    line(e, "const auto epilogue = [&](index row, index x, bool live) {");
    if (share->body)
        held_bytes = emit_share(e, share);
    else
        begin_finishing(e);
    for (int part = 0; e->group->keeps_product && part < share->parts; part++)
        line(e, "if (live) store_pack(%s, row * %" PRId64 " + %" PRId64 " + x * %d, products[%d]);",
             spell_buffer(e, product, true, true), product->sizes.at[2]->min, part * share->width,
             GEMM_LANES, part);
    line(e, "};");
    line(e, "};");
    return held_bytes;
}

static void define_shape(Emitter *e, int parts, int held_bytes) {
    const Node *product = e->group->anchor;
    const GemmTiling *t = e->group->tiling;
    int ahead = held_bytes ? HELD_BYTES / held_bytes : 1;
    const ShapeConstant constants[] = {
        {"COLUMNS", t->columns},
        {"PARTS", parts},
        {"STAGES", t->stages},
        {"BYTES", e->kernel->shared_bytes},
        {"FINISHERS", t->finishers},
        {"A_DOWN", gemm_is_transposed(product, 0)},
        {"B_DOWN", !gemm_is_transposed(product, 1)},
        {"GROUPING", gemm_grouping(product)},
        {"HAS_BIAS", gemm_bias_of(product) != NULL},
        {"AHEAD", ahead < 2            ? 2
                  : ahead < MOST_AHEAD ? ahead
                                       : MOST_AHEAD},
    };
    schedule_define_shape(e, product->dtype, constants, COUNT_OF(constants));
}

static const char *spell_vector(Emitter *e, const Node *x) {
    const char *buffer = x ? spell_buffer(e, x->location.base, false, true) : NULL;
    return x ? arena_format(e->ir->arena, "%s + %s", buffer, spell_index(e, x->location.offset))
             : "nullptr";
}

/* Returns the number of blocks. */
static const Expr *define_gemm(Emitter *e, int64_t width) {
    const Target *target = e->ir->session->target;
    const Node *product = e->group->anchor,
               *ends = gemm_grouping(product) ? product->operands[2] : NULL;
    const Expr *blocks = ir_int(e->ir, target->emulated ? 2 : target->processors);
    blocks = ends ? blocks
                  : expr_min(blocks, ir_int(e->ir, gemm_count_tiles(product, e->group->tiling)));
    const char *rows = spell_integer(e, product->sizes.at[1]), *count = spell_integer(e, blocks);
    const char *extent = gemm_grouping(product) == GEMM_SUM_GROUPS ? "terms[0].depth" : rows;
    line(e, "const Gemm<Shape> gemm{int(%s), %" PRId64 ", int(%s), %" PRId64 ", int(%s), %s};",
         rows, width, count, ends ? ends->sizes.at[0]->min : 0, extent, spell_vector(e, ends));
    return blocks;
}

static const Expr *emit(Emitter *e) {
    const GemmTiling *tiling = e->group->tiling;
    Node *product = e->group->anchor;
    const char *type = spell_stored_type(product->dtype);
    e->kernel->headers[0] = "tile_hopper.cuh";
    e->kernel->headers[1] = "gemm.cuh";
    e->kernel->resident = 1;
    e->kernel->shared_bytes = gemm_shared_bytes(tiling);
    body_visit(e->body, product);
    line(e, "typedef Pack<%s, %d> Products;", type, GEMM_LANES);
    GemmShare share = e->group->epilogue ? gemm_share(e->group->epilogue, product)
                                         : (GemmShare){.parts = 1, product->sizes.at[2]->min};
    define_shape(e, share.parts, define_epilogue(e, &share));

    line(e, "const Term terms[] = {");
    for (int i = 0; i + 1 < product->count; i += 2) {
        const char *a = spell_operand(e, i, GEMM_ROWS),
                   *b = spell_operand(e, i + 1, tiling->columns / share.parts);
        line(e, "{%s, %s, int(%s)},", a, b, spell_integer(e, product->operands[i]->sizes.at[2]));
    }
    line(e, "};");
    const Expr *blocks = define_gemm(e, share.width);
    line(e, "gemm.run(terms, %s, epilogue);", spell_vector(e, gemm_bias_of(product)));
    return blocks;
}

const Schedule SCHEDULE_GEMM = {accepts, plan, emit};
