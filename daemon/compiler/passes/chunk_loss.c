/* A language model's logits are its largest tensor by far, and all that it wants of them is one
 * sum. So they are made for some rows at a time. That sum's gradient is one number, so each such
 * *chunk* can be differentiated at once, and backward has only to scale what forward has found. */
#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/lower/rule.h"
#include "daemon/compiler/passes/passes.h"

enum {
    LEAST_ROWS =
        2048, /* of a chunk, or adding to the weight's gradient takes as long as its product */
    MOST_CHUNKS = 8,
    LEAST_GROWTH = 4, /* from a row of features to one of logits */
    ROW_UNIT = 128,
};

typedef struct {
    Ir *ir;
    Node *loss, *product;
    bool has_gradient;
    Node *losses;   /* of each row */
    Nodes steps;    /* the nodes from the product to the logits */
    Node *parts[3]; /* of each operand's gradient, for an incoming one of 1 */
} Head;

static bool drops_padding(const Node *node, const Node *product) {
    const Map *map = node->with.map;
    bool does = node->op == OP_VIEW && node->operands[0] == product && node->sizes.rank == 3;
    for (int d = 1; does && d < 3; d++)
        does = expr_is(map->start.at[d], 0) && expr_is(map->step.at[d], 1) && map->axis[d] == d;
    return does && node->sizes.at[1] == product->sizes.at[1];
}

/* A chunk's gradients are found before they are scaled, so they need float32's range. */
static bool has_range(const Head *h, const Node *node) {
    return !h->has_gradient || !(node->dtype == F16 || dtype_is_float8(node->dtype));
}

/* Such as a cast, a temperature or a cap. */
static bool is_step(const Head *h, const Node *node, const bool *depends) {
    OpClass class = ir_class(node);
    bool is = class == CLASS_POINTWISE || node->op == OP_RESHAPE || node->op == OP_DETACH ||
              ir_is_slope(node) || drops_padding(node, h->product);
    for (int i = 0; is && i < node->count; i++) {
        const Node *x = node->operands[i];
        is = x->op == OP_CONSTANT || (x->id >= h->product->id && depends[x->id - h->product->id]);
    }
    return is && has_range(h, node);
}

static Node *find_product(Node *x) {
    while (x && x->op != OP_MATMUL) {
        Node *next = NULL;
        for (int i = x->count; i--;)
            next = x->operands[i]->op == OP_CONSTANT ? next : x->operands[i];
        x = next;
    }
    return x;
}

/* Whether all that depends on the product does so through the loss. */
static bool find_steps(Head *h, const bool *is_root) {
    Ir *ir = h->ir;
    int first = h->product->id;
    const Node *logits = h->loss->operands[ENTROPY_LOGITS];
    bool *depends = NEW_ARRAY(ir->arena, bool, ir->nodes.count - (size_t)first);
    depends[0] = true;
    for (int id = first; id < (int)ir->nodes.count; id++) {
        Node *node = ir->nodes.at[id];
        for (int i = 0; i < node->count && node != h->loss; i++)
            depends[id - first] |=
                node->operands[i]->id >= first && depends[node->operands[i]->id - first];
        if (!depends[id - first])
            continue;
        if (is_root[id] || id > h->loss->id ||
            (id > first && id <= logits->id && !is_step(h, node, depends)))
            return false;
        if (id > first && id <= logits->id)
            PUSH(ir->arena, h->steps, node);
    }
    for (int i = ENTROPY_TARGET; i <= ENTROPY_WEIGHT; i++)
        if (h->loss->operands[i]->id >= first && depends[h->loss->operands[i]->id - first])
            return false;
    return true;
}

static int count_chunks(const Head *h) {
    int64_t count = h->product->sizes.at[1]->min / LEAST_ROWS;
    return count < MOST_CHUNKS ? (int)count : MOST_CHUNKS;
}

/* The chunks' parts of a bf16 weight's gradient are rounded before they are added. */
static bool suits(const Head *h, const bool *is_active) {
    const Node *product = h->product, *logits = h->loss->operands[ENTROPY_LOGITS];
    const Graph *graph = h->ir->session->graph;
    const Expr *const *size = product->sizes.at, *depth = product->operands[0]->sizes.at[2];
    bool may_round = graph->reduced_precision_sums || graph->reduced_precision_bf16_sums;
    return expr_is(size[0], 1) && expr_is_constant(size[1]) && count_chunks(h) > 1 &&
           logits->sizes.at[0] == size[1] && expr_is_constant(size[2]) &&
           size[2]->min <= NARROW_LIMIT && size[2]->min / LEAST_GROWTH >= depth->max &&
           !product->region && !h->loss->region && is_active[product->id] == h->has_gradient &&
           has_range(h, product) &&
           (product->dtype != BF16 || may_round || !is_active[product->operands[1]->id]);
}

/* The logits of the chunk whose product has these rows. */
static Node *repeat_steps(const Head *h, Node *rows) {
    Ir *ir = h->ir;
    Table twins = {0};
    *table_slot(ir->arena, &twins, &h->product, sizeof(Node *)) = rows;
    Node *twin = rows;
    EACH (step, h->steps) {
        Node **operands = NEW_ARRAY(ir->arena, Node *, (size_t)step->count);
        for (int i = 0; i < step->count; i++) {
            Node *x = step->operands[i];
            operands[i] = x->op == OP_CONSTANT
                              ? ir_constant(ir, x->dtype, rows->sizes, x->with.constant)
                              : *table_slot(ir->arena, &twins, &x, sizeof(Node *));
        }
        twin = ir_class(step) == CLASS_VIEW ? operands[0]
                                            : ir_add(ir, (Node){step->op, step->dtype, rows->sizes,
                                                                step->count, operands, step->with});
        *table_slot(ir->arena, &twins, &step, sizeof(Node *)) = twin;
    }
    return twin;
}

static Node *stored(Ir *ir, Node *x) {
    return ir_copy(ir, x, dims_dense(&x->sizes, ir_order(x)), COPY_PRIVATE);
}

static Node *plus(Head *h, Node *sum, Node *term) {
    return !sum ? term
                : stored(h->ir, cast(h, op2(h, OP_ADD, widen(h, sum), widen(h, term)), sum->dtype));
}

static void add_chunk(Head *h, const Expr *first, const Expr *count) {
    Ir *ir = h->ir;
    Node *const *of = h->loss->operands, *const *operands = h->product->operands,
                *own[ENTROPY_PARTS];
    const Expr *zero = ir_int(ir, 0), *one = ir_int(ir, 1);
    for (int i = ENTROPY_TARGET; i <= ENTROPY_WEIGHT; i++)
        own[i] = ir_slice(ir, of[i], 0, first, count, one);
    Node *features = ir_slice(ir, operands[0], 1, first, count, one);
    Node *product =
        ir_matmul(ir, features, operands[1], h->product->count > 2 ? operands[2] : NULL);
    Node *rows =
        ir_slice(ir, ir_squeeze(ir, product, 1), 1, zero, of[ENTROPY_LOGITS]->sizes.at[1], one);
    Node *logits = repeat_steps(h, rows);
    Node *is_named =
        op2(h, OP_EQ, cast(h, ir_iota(ir, rows->sizes, 1), I32), cast(h, own[ENTROPY_TARGET], I32));

    Node *shifted = op2(h, OP_SUB, logits, ir_reduce(ir, OP_MAX, logits, 2));
    Op exp = logits->dtype == F32 ? OP_QUICK_EXP : OP_EXP;
    Node *log_sum = op1(h, OP_LOG, ir_reduce(ir, OP_ADD, op1(h, exp, shifted), 2));
    Node *named = ir_reduce(ir, OP_ADD, where(h, is_named, shifted, like(h, shifted, 0)), 2);
    Node *losses = mul(h, op2(h, OP_SUB, log_sum, named), own[ENTROPY_WEIGHT]);

    Node *slope = op2(h, OP_SUB, op1(h, exp, op2(h, OP_SUB, shifted, log_sum)),
                      cast(h, is_named, logits->dtype));
    slope =
        mul(h, slope,
            where(h, own[ENTROPY_COUNTS], own[ENTROPY_WEIGHT], like(h, own[ENTROPY_WEIGHT], 0)));
    slope = differentiate_through(ir, logits, slope, rows);
    slope =
        ir_pad(ir, ir_unsqueeze(ir, slope, 0), product->sizes, dims_filled(3, zero), (Number){0});
    Pullback d = {ir, product, slope};
    Map place = map_identity(ir, 3);
    place.start.at[1] = first;
    h->parts[0] = ir_update(ir, h->parts[0], derivative_of(product)(&d, 0), place);
    for (int i = 1; i < product->count; i++)
        h->parts[i] = plus(h, h->parts[i], derivative_of(product)(&d, i));
    h->losses = ir_update(ir, h->losses, ir_unsqueeze(ir, stored(ir, losses), 0), place);
}

/* Operands: the sum, each of the product's with its part, and which rows count. A mean of no rows
 * has an infinite slope, but only a row that counts passes that on. */
static Node *scale_part(Pullback *d, int operand) {
    if (operand % 2 == 0)
        return NULL;
    Node *part = widen(d, d->node->operands[operand + 1]);
    Node *counts = cast(d, d->node->operands[d->node->count - 1], I32);
    if (operand > 1)
        counts = ir_reshape(d->ir, ir_reduce(d->ir, OP_MAX, counts, 3), (Dims){0});
    Node *g = cast(d, d->g, part->dtype);
    g = where(d, opk(d, OP_EQ, counts, 0), like(d, g, 0), g);
    return cast(d, mul(d, part, g), d->node->operands[operand]->dtype);
}

static Node *chunk(Ir *ir, Node *node, void *heads) {
    Head *h = ((Head **)heads)[node->id];
    if (!h || !session_applies(ir->session, PASS_CHUNK_LOSS, node->call))
        return node;
    int64_t rows = h->product->sizes.at[1]->min;
    int64_t each = ((rows - 1) / count_chunks(h) / ROW_UNIT + 1) * ROW_UNIT;
    h->losses = ir_constant(ir, node->dtype, DIMS(ir_int(ir, 1), ir_int(ir, rows), ir_int(ir, 1)),
                            (Number){0});
    h->parts[0] = like(h, h->product->operands[0], 0);
    for (int64_t first = 0; first < rows; first += each)
        add_chunk(h, ir_int(ir, first), ir_int(ir, rows - first < each ? rows - first : each));
    Node *total = ir_reduce(
        ir, OP_ADD, where(h, node->operands[ENTROPY_COUNTS], h->losses, like(h, h->losses, 0)), 7);
    Nodes operands = {0};
    PUSH(ir->arena, operands, ir_detach(ir, ir_reshape(ir, total, node->sizes)));
    for (int i = 0; i < h->product->count; i++) {
        PUSH(ir->arena, operands, h->product->operands[i]);
        PUSH(ir->arena, operands, ir_detach(ir, h->parts[i]));
    }
    PUSH(ir->arena, operands, node->operands[ENTROPY_COUNTS]);
    return ir_derived(ir, (Attributes){.derivative = scale_part}, (int)operands.count, operands.at);
}

void chunk_loss(Ir *ir) {
    Head **heads = NEW_ARRAY(ir->arena, Head *, ir->nodes.count);
    bool *is_root = NEW_ARRAY(ir->arena, bool, ir->nodes.count);
    const bool *is_active = differentiate_find_active(ir);
    ir_mark_roots(ir, is_root);
    EACH (node, ir->nodes) {
        Head h = {ir, node,
                  formula_is_cross_entropy(node) ? find_product(node->operands[ENTROPY_LOGITS])
                                                 : NULL,
                  is_active[node->id]};
        if (h.product && suits(&h, is_active) && find_steps(&h, is_root))
            heads[node->id] = arena_copy(ir->arena, &h, sizeof h);
    }
    ir_rewrite(ir, chunk, heads);
}
