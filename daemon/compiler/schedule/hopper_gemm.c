/* A matrix product with its epilogue. kernels/gemm.cuh has the main loop. */
#include "daemon/compiler/gemm/gemm.h"

#include <inttypes.h>

#include "daemon/compiler/schedule/schedule.h"

enum {
    OTHER_WARPS = 9, /* than those that finish */
    LANES = 8,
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
    line(e, "return [=](const Products &products) {");
}

/* Returns the bytes that its loads hold. */
static int define_epilogue(Emitter *e) {
    const Group *group = e->group;
    Node *product = group->anchor;
    const Expr *columns = product->sizes.at[2];
    int bytes = 0;
    line(e, "const auto epilogue = [&](index row, index x, bool live) {");
    if (group->epilogue) {
        Geometry g = geometry_with_lanes_across(group->body, LANES);
        g.x = expr_variable(expr_over(columns, LANES), 0);
        const Expr *row = emitter_name(
            e, "row", expr_variable(expr_mul(product->sizes.at[0], product->sizes.at[1]), 0));
        g.row = expr_add(expr_mul(row, columns), expr_add(expr_times(g.x, LANES), g.l));
        Emitter *own = emitter_for_group(e, group->epilogue, g);
        emit_work(own, &own->phases.at[0]->once,
                  &(Access){"live", .given = product, begin_finishing});
        EACH (scalar, own->body->scalars)
            if (scalar->kind == SCALAR_LOAD && scalar->source != product &&
                (scalar->uses & USES_LANE))
                bytes += LANES * dtype_info(scalar->dtype)->bytes;
        EACH (node, own->body->visited)
            body_visit(e->body, node);
    } else {
        begin_finishing(e);
    }
    if (group->keeps_product)
        line(e, "if (live) store_pack(%s, row * %" PRId64 " + x * %d, products);",
             spell_buffer(e, product, true, true), columns->min, LANES);
    line(e, "};");
    line(e, "};");
    return bytes;
}

static void define_shape(Emitter *e, int held_bytes) {
    const Node *product = e->group->anchor;
    const GemmTiling *t = e->group->tiling;
    int ahead = held_bytes ? HELD_BYTES / held_bytes : 1;
    const ShapeConstant constants[] = {
        {"COLUMNS", t->columns},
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
static const Expr *define_gemm(Emitter *e) {
    const Target *target = e->ir->session->target;
    const Node *product = e->group->anchor,
               *ends = gemm_grouping(product) ? product->operands[2] : NULL;
    const Expr *blocks = ir_int(e->ir, target->emulated ? 2 : target->processors);
    blocks = ends ? blocks
                  : expr_min(blocks, ir_int(e->ir, gemm_count_tiles(product, e->group->tiling)));
    const char *rows = spell_integer(e, product->sizes.at[1]), *count = spell_integer(e, blocks);
    const char *extent = gemm_grouping(product) == GEMM_SUM_GROUPS ? "terms[0].depth" : rows;
    line(e, "const Gemm<Shape> gemm{int(%s), %" PRId64 ", int(%s), %" PRId64 ", int(%s), %s};",
         rows, product->sizes.at[2]->min, count, ends ? ends->sizes.at[0]->min : 0, extent,
         spell_vector(e, ends));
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
    line(e, "typedef Pack<%s, %d> Products;", type, LANES);
    define_shape(e, define_epilogue(e));

    line(e, "const Term terms[] = {");
    for (int i = 0; i + 1 < product->count; i += 2) {
        const char *a = spell_operand(e, i, GEMM_ROWS),
                   *b = spell_operand(e, i + 1, tiling->columns);
        line(e, "{%s, %s, int(%s)},", a, b, spell_integer(e, product->operands[i]->sizes.at[2]));
    }
    line(e, "};");
    const Expr *blocks = define_gemm(e);
    line(e, "gemm.run(terms, %s, epilogue);", spell_vector(e, gemm_bias_of(product)));
    return blocks;
}

const Schedule SCHEDULE_GEMM = {accepts, plan, emit};
