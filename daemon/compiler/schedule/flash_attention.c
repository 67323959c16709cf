/* Attention that stores no scores. kernels/flash.cuh has the main loops. */
#include "daemon/compiler/flash/flash.h"

#include <math.h>

#include "daemon/compiler/emit/reader.h"
#include "daemon/compiler/schedule/schedule.h"

#define FORMAT(e, ...) arena_format((e)->ir->arena, __VA_ARGS__)

/* NVRTC takes seconds over a wide step of a formula that is any heavier. */
enum { HEAVIEST_WIDE_STEP = 20 };
enum { WARPGROUP = 128, CACHE_BYTES = 24 << 20 };

typedef struct {
    Node *node, **of, *results[3];
    FlashRole role;
    bool on_hopper;
    Tiling tiling;
    Node *rows, *columns; /* the query and the key, or the other way round */
} Loop;

static bool accepts(const Group *group, int most_lanes) {
    (void)most_lanes;
    return group->anchor && group->anchor->op == OP_FLASH;
}

static Geometry plan(const Group *group, int most_lanes) {
    (void)most_lanes;
    return geometry_with_lanes_across(group->body, 1);
}

static Loop describe(const Emitter *e) {
    Session *session = e->ir->session;
    Node *node = e->group->anchor, **of = node->operands;
    Loop k = {node, of, .role = flash_role(node)};
    for (size_t i = (size_t)node->id; i < e->ir->nodes.count; i++) {
        Node *result = e->ir->nodes.at[i];
        if (result->op == OP_RESULT && result->operands[0] == node)
            k.results[result->with.position] = result;
    }
    k.on_hopper = session->target->capability == 90 && of[FLASH_QUERY]->dtype != F32 &&
                  session_applies(session, PASS_HOPPER, node->call);
    k.rows = of[k.role >= FLASH_BY_KEYS ? FLASH_KEY : FLASH_QUERY];
    k.columns = of[k.role >= FLASH_BY_KEYS ? FLASH_QUERY : FLASH_KEY];
    return k;
}

/* Whether the formula gives its score or minus infinity. */
static bool is_plain(const Loop *k, const Node *formula) {
    while (formula->op == OP_WHERE && !formula->operands[0]->is_virtual &&
           formula->operands[2]->op == OP_CONSTANT &&
           formula->operands[2]->with.constant.real == -INFINITY)
        formula = formula->operands[1];
    double scale = k->node->with.constant.real;
    return formula->op == OP_SCORE && scale > 0x1p-60 && scale < 0x1p60;
}

static int64_t count_section(const Loop *k) {
    const Expr *const *size = k->columns->sizes.at;
    double bytes = (double)expr_hint(size[2]) * dtype_info(k->columns->dtype)->bytes *
                   (double)(size[3]->min + k->of[FLASH_VALUE]->sizes.at[3]->min) *
                   (double)size[1]->min / (double)k->rows->sizes.at[1]->min;
    return schedule_power_of_two((int64_t)(CACHE_BYTES / 2.0 / fmax(bytes, 1)), 1, 1024);
}

static void define_shape(Emitter *e, const Loop *k) {
    const Tiling *t = &k->tiling;
    int rows = t->groups * FLASH_GROUP_ROWS;
    const ShapeConstant constants[] = {
        {"GROUPS", t->groups},
        {"ROWS", rows},
        {"COLUMNS", t->columns},
        {"STAGES", t->stages},
        {"BYTES", t->shared_bytes},
        {"HEADS", k->rows->sizes.at[1]->min},
        {"COLUMN_HEADS", k->columns->sizes.at[1]->min},
        {"SECTION", count_section(k)},
        {"RISES", k->role < FLASH_BY_KEYS},
        {"KEY_SIZE", k->of[FLASH_KEY]->sizes.at[3]->min},
        {"VALUE_SIZE", k->of[FLASH_VALUE]->sizes.at[3]->min},
        {"HAS_PARTIAL", k->of[FLASH_PARTIAL] != k->of[FLASH_SEEN]},
        {"PLAIN_SEEN", is_plain(k, k->of[FLASH_SEEN])},
        {"PLAIN_PARTIAL", is_plain(k, k->of[FLASH_PARTIAL])},
        {"WHOLE_ROWS", expr_is_multiple(k->rows->sizes.at[2], rows)},
        {"WHOLE_COLUMNS", expr_is_multiple(k->columns->sizes.at[2], t->columns)},
        {"IS_UNSAFE", (k->node->with.position & FLASH_UNSAFE) != 0},
        {"WANTS_KEYS", k->results[0] != NULL},
        {"WANTS_VALUES", k->results[1] != NULL},
    };
    schedule_define_shape(e, k->rows->dtype, constants, COUNT_OF(constants));
}

/* A function of the element's index. It gives both nodes' values, if there are two. Returns its
 * weight. */
static int define_function(Emitter *e, const char *name, Node *node, Node *second) {
    static const char *const names[] = {"batch", "head", "query", "key"};
    Dims index = node->sizes;
    for (int d = 0; d < index.rank; d++)
        index.at[d] = emitter_name(e, names[d], expr_variable(index.at[d], 0));
    line(e, "const auto %s = [&](%sindex batch, index head, index query, index key) {", name,
         node != e->group->anchor->operands[FLASH_KINDS] ? "float score, " : "");
    bool is_rough = e->group->anchor->operands[FLASH_QUERY]->dtype != F32;
    Reader *reader =
        reader_of_formulas(e, (Node *[]){node, second}, second ? 2 : 1, &index, is_rough);
    reader_emit_function(reader);
    line(e, "};");
    return reader_weigh(reader);
}

static const char *spell_pointer(Emitter *e, Node *x, bool written) {
    if (!x)
        return "nullptr";
    const char *buffer = spell_buffer(e, x->location.base, written, x->sizes.rank == 4);
    const char *offset = spell_index(e, x->location.offset);
    return written ? buffer
                   : FORMAT(e, "(%s *)%s + (%s)", spell_stored_type(x->dtype), buffer, offset);
}

static const char *spell_rows(Emitter *e, Node *x, bool written) {
    Text text = text_new(e->ir->arena);
    text_add(&text, "{%s", spell_pointer(e, x, written));
    for (int d = 0; x && d < 3; d++)
        text_add(&text, ", %s",
                 expr_is(x->sizes.at[d], 1) ? "0" : spell_index(e, x->location.strides.at[d]));
    text_put(&text, "}");
    return text.data;
}

static const char *spell_source(Emitter *e, const Loop *k, int operand) {
    Node *x = k->of[operand];
    bool by_queries = operand == FLASH_QUERY || operand == FLASH_GRADIENT;
    bool is_resident = by_queries == (k->role < FLASH_BY_KEYS);
    if (k->on_hopper)
        return spell_tensor_map(
            e, x, is_resident ? k->tiling.groups * FLASH_GROUP_ROWS : k->tiling.columns);
    const char *rows = spell_rows(e, x, false);
    return FORMAT(e, "{%s, int(%s)}", rows, spell_index(e, x->sizes.at[2]));
}

static void call_main_loop(Emitter *e, const Loop *k) {
    static const char *const loops[] = {"forward", "by_queries", "by_learned", "by_keys",
                                        "by_keys"};
    bool is_forward = k->role == FLASH_FORWARD;
    if (k->role == FLASH_BY_LEARNED)
        define_function(e, "place", k->of[FLASH_PLACE], NULL);
    line(e, "flash.%s(", loops[k->role]);
    for (int operand = FLASH_QUERY; operand <= FLASH_VALUE; operand++)
        line(e, "    %s,", spell_source(e, k, operand));
    if (!is_forward)
        line(e, "    %s,", spell_source(e, k, FLASH_GRADIENT));
    const char *statistics[3];
    for (int i = 0; i < 3; i++)
        statistics[i] = is_forward ? spell_pointer(e, i < 2 ? k->results[1 + i] : NULL, true)
                                   : spell_pointer(e, k->of[FLASH_TOP + i], false);
    line(e, "    {%s, %s, %s},", statistics[0], statistics[1], statistics[2]);
    if (k->role >= FLASH_BY_KEYS)
        line(e, "    %s,", spell_rows(e, k->results[0], true));
    if (k->role == FLASH_BY_LEARNED)
        line(e, "    %s, place);", spell_buffer(e, k->of[FLASH_SUMS], true, false));
    else
        line(e, "    %s);", spell_rows(e, k->results[k->role >= FLASH_BY_KEYS], true));
}

/* Returns the weight of the heavier one. */
static int define_formulas(Emitter *e, const Loop *k) {
    Node **of = k->of;
    bool has_slopes = k->role != FLASH_FORWARD;
    define_function(e, "kind", of[FLASH_KINDS], NULL);
    define_function(e, "keep", of[FLASH_KEEP], NULL);
    define_function(e, "seen", of[FLASH_SEEN], has_slopes ? of[FLASH_SEEN_SLOPE] : NULL);
    return define_function(e, "partial", of[FLASH_PARTIAL],
                           has_slopes ? of[FLASH_PARTIAL_SLOPE] : NULL);
}

static const Expr *emit(Emitter *e) {
    const Target *target = e->ir->session->target;
    Loop k = describe(e);
    Node **of = k.of;
    e->kernel->headers[0] = k.on_hopper ? "tile_hopper.cuh" : "tile_warps.cuh";
    e->kernel->headers[1] = "flash.cuh";
    e->kernel->resident = 1;
    e->in_lanes = true;
    body_visit(e->body, k.node);
    line(e, "bool has_strayed = false;");
    bool is_heavy = define_formulas(e, &k) > HEAVIEST_WIDE_STEP;

    bool only_hides = is_plain(&k, of[FLASH_PARTIAL]) && of[FLASH_KEEP]->op == OP_CONSTANT;
    k.tiling = flash_tiling(target, (TilingNeeds){k.role, of[FLASH_KEY], of[FLASH_VALUE],
                                                  k.on_hopper, is_heavy, only_hides});
    e->kernel->shared_bytes = k.tiling.shared_bytes;
    e->geometry.across = k.tiling.groups * WARPGROUP + (k.tiling.groups > 1 ? WARPGROUP : WARP);
    define_shape(e, &k);
    const Expr *const *size = k.rows->sizes.at;
    const char *batches = spell_index(e, size[0]), *rows = spell_index(e, size[2]),
               *columns = spell_index(e, k.columns->sizes.at[2]);
    line(
        e,
        "const Flash flash{Shape{}, int(%s), int(%s), int(%s), %s, %s, kind, seen, partial, keep};",
        batches, rows, columns, spell_number(e->ir->arena, F32, k.node->with.constant),
        spell_buffer(e, of[FLASH_COUNTER], true, false));
    call_main_loop(e, &k);
    line(e, "if (has_strayed) stop_kernel();");

    int per_processor =
        2 * k.tiling.shared_bytes <= target->shared_bytes && k.tiling.groups == 1 ? 2 : 1;
    const Expr *items =
        expr_mul(expr_mul(size[0], size[1]),
                 schedule_count_blocks(size[2], k.tiling.groups * FLASH_GROUP_ROWS));
    return expr_min(items,
                    ir_int(e->ir, (target->emulated ? 2 : target->processors) * per_processor));
}

const Schedule SCHEDULE_FLASH = {accepts, plan, emit};
