/* Attention for a few queries. kernels/attention.cuh has the main loop. A block's *rows* are the
 * queries of all the heads that share one head of keys. */
#include <inttypes.h>

#include "daemon/compiler/emit/reader.h"
#include "daemon/compiler/schedule/schedule.h"

enum {
    CHUNK = 8,
    MOST_WARPS = 8,
    SHARED_BYTES = 44 << 10,
    SMALL_HEAD = 64, /* up to which a warp has registers for 32 keys at a time */
};

typedef struct {
    Node *node, *query, *key, *value, *bias;
    const Expr *batches, *queries, *length, *rows;
    int64_t shared_heads, group, splits, key_size, value_size, rows_per_block;
} Attention;

static Attention describe(const Group *group) {
    Node *node = group->anchor, **operands = node->operands;
    const Expr *const *q = operands[0]->sizes.at, *const *v = operands[2]->sizes.at;
    int64_t sharers = q[1]->min / v[1]->min;
    const Expr *rows = expr_times(q[2], sharers);
    return (Attention){node,
                       operands[0],
                       operands[1],
                       operands[2],
                       operands[3],
                       .batches = q[0],
                       .queries = q[2],
                       .length = v[2],
                       .rows = rows,
                       .shared_heads = v[1]->min,
                       .group = sharers,
                       .splits = node->sizes.at[3]->min,
                       .key_size = q[3]->min,
                       .value_size = v[3]->min,
                       .rows_per_block = rows->max < FEW_ROWS ? rows->max : FEW_ROWS};
}

static bool accepts(const Group *group, int most_lanes) {
    (void)most_lanes;
    return group->anchor && group->anchor->op == OP_ATTEND;
}

static int count_tile(const Attention *a) {
    return a->key_size <= SMALL_HEAD && a->value_size <= SMALL_HEAD ? 32 : 16;
}

static Geometry plan(const Group *group, int most_lanes) {
    (void)most_lanes;
    Attention a = describe(group);
    int warps = schedule_power_of_two(a.length->max / a.splits / count_tile(&a), 1, MOST_WARPS);
    while (warps * a.rows_per_block * (a.value_size + 2) * (int64_t)sizeof(float) > SHARED_BYTES)
        warps /= 2;
    Geometry g = geometry_with_lanes_across(group->body, 1);
    g.across = warps * WARP;
    return g;
}

static const Expr *variable(Emitter *e, const char *name, const Expr *extent) {
    return emitter_name(e, name, expr_variable(extent, 0));
}

/* Begins a function that takes a row first, and defines the row's head and query. */
static void open_by_row(Emitter *e, const Attention *a, const char *name, const char *parameters) {
    line(e, "const auto %s = [&](index row, %s) {", name, parameters);
    line(e, "const index head = shared_head * %" PRId64 " + (first_row + row) / queries;",
         a->group);
    line(e, "const index place = (first_row + row) %% queries;");
}

static Reader *read_chunk(Emitter *e, Node *node, Dims start, bool is_read_once) {
    const Expr *chunks = expr_over(node->sizes.at[3], CHUNK);
    dims_push(&start, expr_times(variable(e, "chunk", chunks), CHUNK));
    return reader_of_runs(e, (Runs){node, &start, 1, 3, CHUNK, is_read_once});
}

static void close_function(Emitter *e, Reader *reader) {
    reader_emit_function(reader);
    line(e, "};");
}

/* `row` has the batch, the head and the query. */
static void define_store(Emitter *e, const Attention *a, const Dims *row) {
    Node *node = a->node;
    Dims index = DIMS(row->at[0], row->at[2], row->at[1], variable(e, "split", node->sizes.at[3]),
                      ir_int(e->ir, 0));
    open_by_row(e, a, "store", "index element, float sum, float greatest, float total");
    const char *buffer = spell_buffer(e, node, true, false);
    line(e, "const auto out = %s + (%s);", buffer,
         spell_index(e, index_flatten(e->ir->algebra, &index, &node->strides)));
    if (a->splits == 1) {
        line(e, "put(out[element], round_to_%s(sum / maximum(total, 1.0f)));",
             dtype_info(node->dtype)->name);
    } else {
        line(e, "out[element] = sum;");
        line(e, "if (element < 2) out[%" PRId64 " + element] = element ? total : greatest;",
             a->value_size);
    }
    line(e, "};");
}

/* Returns whether the bias can be read before the wait. */
static bool define_operands(Emitter *e, const Attention *a) {
    const Expr *batch = variable(e, "batch", a->batches),
               *position = variable(e, "position", a->length);
    Dims row =
        DIMS(batch, variable(e, "head", a->query->sizes.at[1]), variable(e, "place", a->queries));
    Dims column = DIMS(batch, variable(e, "shared_head", a->key->sizes.at[1]), position);
    Dims score = dims_join(&row, &DIMS(position));
    Reader *bias = reader_of_runs(e, (Runs){a->bias, &score, 1, 3, 1});

    open_by_row(e, a, "query", "index chunk");
    close_function(e, read_chunk(e, a->query, row, false));
    line(e, "const auto key = [&](index position, index chunk) {");
    close_function(e, read_chunk(e, a->key, column, true));
    line(e, "const auto value = [&](index position, index chunk) {");
    close_function(e, read_chunk(e, a->value, column, true));
    open_by_row(e, a, "bias", "index position");
    close_function(e, bias);
    define_store(e, a, &row);
    return reader_is_early(bias);
}

static const Expr *emit(Emitter *e) {
    Attention a = describe(e->group);
    const Expr *row_blocks = schedule_count_blocks(a.rows, a.rows_per_block);
    e->kernel->headers[0] = "attention.cuh";
    e->kernel->resident = 1;
    e->in_lanes = true;
    line(e, "const index queries = %s, row_blocks = %s;", spell_index(e, a.queries),
         spell_index(e, row_blocks));
    line(e, "const index split = block %% %" PRId64 ", unit = block / %" PRId64 ";", a.splits,
         a.splits);
    line(e, "const index first_row = unit %% row_blocks * %" PRId64 ";", a.rows_per_block);
    line(e, "const index shared_head = unit / row_blocks %% %" PRId64 ";", a.shared_heads);
    line(e, "const index batch = unit / row_blocks / %" PRId64 ";", a.shared_heads);
    bool knows_what_is_hidden = define_operands(e, &a);

    line(e, "const int rows = minimum<index>(%s - first_row, %" PRId64 ");", spell_index(e, a.rows),
         a.rows_per_block);
    line(e,
         "FewQueries<%s, %d, %" PRId64 ", %" PRId64 ", %d, %" PRId64 ", %" PRId64
         "> attention = {int(split), rows, int(%s)};",
         spell_stored_type(a.query->dtype), e->geometry.across / WARP, a.splits, a.rows_per_block,
         count_tile(&a), a.key_size, a.value_size, spell_index(e, a.length));
    if (!knows_what_is_hidden)
        emit_wait(e);
    line(e, "attention.find_what_hides(bias);");
    if (knows_what_is_hidden)
        emit_wait(e);
    line(e, "attention.attend(%s, query, key, value, bias);",
         spell_number(e->ir->arena, F32, a.node->with.constant));
    line(e, "attention.finish(store);");
    return expr_times(expr_mul(a.batches, row_blocks), a.shared_heads * a.splits);
}

const Schedule SCHEDULE_ATTENTION = {accepts, plan, emit};
