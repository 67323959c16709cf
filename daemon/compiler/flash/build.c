/* The nodes of forward, and of its derivative. */
#include <math.h>

#include "common/abilities.h"
#include "daemon/compiler/flash/flash.h"
#include "daemon/compiler/grad/grad.h"
#include "daemon/compiler/ir/formula.h"

enum {
    LARGEST_HEAD = 256,
    LARGEST_JOINT_HEAD = 128, /* whose key's and value's gradients fit in one kernel */
    HEAD_UNIT = 8,
};

static bool is_head(const Node *x, DType dtype) {
    const Expr *const *size = x->sizes.at;
    return x->dtype == dtype && x->sizes.rank == 4 && size[0]->min > 0 && size[1]->min > 0 &&
           size[2]->min > 0 && size[3]->min > 0 && size[3]->max <= LARGEST_HEAD &&
           expr_is_constant(size[1]) && expr_is_constant(size[3]);
}

bool flash_suits(const Ir *ir, const Flash *f) {
    const Session *session = ir->session;
    DType dtype = f->query->dtype;
    const Expr *const *q = f->query->sizes.at, *const *k = f->key->sizes.at,
                      *const *v = f->value->sizes.at;
    return (dtype == F16 || dtype == BF16 || dtype == F32) && is_head(f->query, dtype) &&
           is_head(f->key, dtype) && is_head(f->value, dtype) && q[0] == k[0] && k[0] == v[0] &&
           k[1] == v[1] && q[1]->min % k[1]->min == 0 && k[2] == v[2] && q[3] == k[3] &&
           abilities_have(session->options->abilities, ABILITY_tiles) &&
           flash_tiling(session->target, (TilingNeeds){FLASH_BY_KEYS, f->key, f->value}).stages;
}

Dims flash_score_sizes(const Flash *f) {
    const Expr *const *q = f->query->sizes.at;
    return DIMS(q[0], q[1], q[2], f->key->sizes.at[2]);
}

Node *flash_score(Ir *ir, const Flash *flash) {
    /* The position keeps two formulas apart, so that each lies close to its own score. */
    return ir_add(ir, (Node){OP_SCORE, F32, flash_score_sizes(flash), .with.position = ir->call});
}

/* Dense, with contiguous rows. */
static Dims strides_in(const Dims *sizes, Order order) {
    return dims_dense(sizes,
                      order.at[sizes->rank - 1] == sizes->rank - 1 ? order : order_row_major());
}

static bool lies_right(const Ir *ir, const Node *x) {
    const Location *place = &x->location;
    if (x->sizes.rank < 4)
        return place->base && dims_same_layout(&x->sizes, &place->strides,
                                               (Dims[]){dims_dense(&x->sizes, order_row_major())});
    int unit = ALIGNMENT / dtype_info(x->dtype)->bytes,
        input = place->base ? ir_input_of(place->base) : -1;
    bool is_right = place->base && expr_is(place->strides.at[3], 1) &&
                    expr_is_multiple(place->offset, unit) &&
                    (input < 0 || ir_input_is_aligned(ir, input));
    for (int d = 0; d < 3; d++)
        is_right &= expr_is(x->sizes.at[d], 1) ||
                    (place->strides.at[d]->min > 0 && expr_is_multiple(place->strides.at[d], unit));
    return is_right;
}

static Node *place(Ir *ir, Node *node, void *copies) {
    if (node->op != OP_FLASH)
        return node;
    Node **of = node->operands;
    of[FLASH_COUNTER] = ir_copy(ir, of[FLASH_COUNTER], (Dims){0}, COPY_PRIVATE);
    if (flash_role(node) == FLASH_BY_LEARNED)
        of[FLASH_SUMS] = ir_copy(ir, of[FLASH_SUMS], DIMS(ir_int(ir, 1)), COPY_PRIVATE);
    for (int i = FLASH_QUERY; i < node->count; i++) {
        if (flash_computes(i) || lies_right(ir, of[i]))
            continue;
        Node **copy = (Node **)table_slot(ir->arena, copies, &of[i], sizeof(Node *));
        Order order = of[i]->sizes.rank < 4 ? order_row_major() : ir_order(of[i]);
        if (!*copy)
            *copy = ir_copy(ir, of[i], strides_in(&of[i]->sizes, order), COPY_PRIVATE);
        of[i] = *copy;
    }
    return node;
}

void flash_place_operands(Ir *ir) {
    ir_rewrite(ir, place, &(Table){0});
}

static Node *result_like(Ir *ir, Node *step, int position, const Node *x, Order order) {
    return ir_result(ir, step, position, x->dtype, x->sizes, strides_in(&x->sizes, order));
}

static Node *statistic(Ir *ir, Node *forward, int position) {
    Dims sizes = dims_range(&forward->operands[FLASH_QUERY]->sizes, 0, 3);
    return ir_result(ir, forward, position, F32, sizes, dims_dense(&sizes, order_row_major()));
}

/* The gradient of the logarithm of the sum arrives first, and waits here for the output's. */
typedef struct {
    Node *log_sum_gradient;
    Node *backward[FLASH_BY_VALUES + 1];
    Node *operands[FLASH_OPERANDS];
} Pull;

/* Operands: the logarithm, and the output. */
static Node *log_sum_gradient(Pullback *d, int operand) {
    Node *output = d->node->operands[1];
    if (operand != 1)
        return NULL;
    ((Pull *)d->node->with.context)->log_sum_gradient = d->g;
    return like(d, output, 0);
}

/* The operands of the output's DERIVED. The last are those of `Flash.learned`. */
enum { OUTPUT, QUERY, KEY, VALUE, TOP, LOG_TOTAL, SCORE, LEARNED };

static void gather_operands(Pullback *d, Pull *pull) {
    Node *const *of = d->node->operands, **operands = pull->operands;
    const Node *forward = of[OUTPUT]->operands[0];
    for (int i = 0; i < forward->count; i++)
        operands[i] = forward->operands[i];
    operands[FLASH_GRADIENT] = d->g;
    operands[FLASH_TOP] = of[TOP];
    operands[FLASH_LOG_TOTAL] = of[LOG_TOTAL];
    Node *terms = mul(d, widen(d, d->g), widen(d, of[OUTPUT]));
    Node *shift = ir_squeeze(d->ir, ir_reduce(d->ir, OP_ADD, terms, 1u << 3), 1u << 3);
    shift = pull->log_sum_gradient ? op2(d, OP_SUB, shift, pull->log_sum_gradient) : shift;
    /* The output of a query that sees nothing may be NaN, which a hidden score must not get. */
    operands[FLASH_SHIFT] =
        where(d, opk(d, OP_EQ, of[LOG_TOTAL], INFINITY), like(d, shift, 0), shift);
}

static Node *add_backward(Pullback *d, Pull *pull, FlashRole role, const Node *varied) {
    Node **operands = pull->operands;
    for (int i = 0; i < 2; i++) {
        const Node *formula = operands[FLASH_SEEN + i];
        operands[FLASH_SEEN_SLOPE + i] =
            cast(d, differentiate_through(d->ir, formula, like(d, formula, 1), varied), F32);
    }
    Attributes with = {.constant = d->node->operands[OUTPUT]->operands[0]->with.constant,
                       .position = (int)role};
    int count = role == FLASH_BY_LEARNED ? FLASH_OPERANDS : FLASH_SUMS;
    return ir_add(d->ir, (Node){OP_FLASH, .count = count, operands, with});
}

/* Two reads of one element may have become one node, which has the slope of both. */
static Node *learned_gradient(Pullback *d, Pull *pull, int operand) {
    Node *const *of = d->node->operands, *x = of[operand];
    for (int earlier = LEARNED; earlier < operand; earlier += 3)
        if (of[earlier + 1] == of[operand + 1])
            return NULL;
    Dims flat = DIMS(ir_numel(d->ir, x));
    pull->operands[FLASH_SUMS] = ir_constant(d->ir, F32, flat, (Number){0});
    pull->operands[FLASH_PLACE] = of[operand + 2];
    Node *step = add_backward(d, pull, FLASH_BY_LEARNED, of[operand + 1]);
    Node *sums = ir_result(d->ir, step, 0, F32, flat, DIMS(ir_int(d->ir, 1)));
    return cast(d, ir_reshape(d->ir, sums, x->sizes), x->dtype);
}

static Node *output_gradient(Pullback *d, int operand) {
    Pull *pull = (Pull *)d->node->with.context;
    Node *const *of = d->node->operands;
    if (operand >= LEARNED ? (operand - LEARNED) % 3 : operand < QUERY || operand > VALUE)
        return NULL;
    if (!pull->operands[FLASH_SHIFT])
        gather_operands(d, pull);
    if (operand >= LEARNED)
        return learned_gradient(d, pull, operand);
    bool are_apart = of[KEY]->sizes.at[3]->min > LARGEST_JOINT_HEAD ||
                     of[VALUE]->sizes.at[3]->min > LARGEST_JOINT_HEAD;
    FlashRole role = operand == QUERY                ? FLASH_BY_QUERIES
                     : operand == VALUE && are_apart ? FLASH_BY_VALUES
                                                     : FLASH_BY_KEYS;
    if (!pull->backward[role])
        pull->backward[role] = add_backward(d, pull, role, of[SCORE]);
    return result_like(d->ir, pull->backward[role], operand == VALUE, of[operand],
                       ir_order(of[operand]));
}

/* Philox would cost several times the rest of a weight's work. So each query draws a multiplier and
 * an offset, each key draws a number, and a weight's 32 bits are their product and sum. The bits of
 * any one row or column are independent. */
void flash_add_dropout(Ir *ir, Flash *f, Node *seed, double probability) {
    const Expr *const *size = f->seen->sizes.at, *one = ir_int(ir, 1), *queries = size[2];
    Dims sizes = DIMS(size[0], size[1], one, expr_add(expr_times(queries, 2), size[3]));
    Node *bits = ir_add(ir, (Node){OP_RANDOM, I64, sizes, 1, &seed, {.position = ir->call}});
    bits = ir_copy(ir, ir_cast(ir, bits, I32), dims_dense(&sizes, order_row_major()), COPY_PRIVATE);
    Node *of_keys = ir_slice(ir, bits, 3, ir_int(ir, 0), size[3], one);
    Node *multiplier = ir_transpose(ir, ir_slice(ir, bits, 3, size[3], queries, one), 2, 3);
    Node *offset =
        ir_transpose(ir, ir_slice(ir, bits, 3, expr_add(size[3], queries), queries, one), 2, 3);
    multiplier = ir_with_number(ir, OP_OR, multiplier, 1, false);
    Node *drawn =
        ir_pointwise(ir, OP_ADD, ir_pointwise(ir, OP_MUL, multiplier, of_keys, NULL), offset, NULL);
    double least = fmin(round(ldexp(probability - 0.5, 32)), INT32_MAX);
    f->keep = ir_pointwise(ir, OP_WHERE, ir_with_number(ir, OP_LE, drawn, least, true),
                           ir_like(ir, f->seen, 1 / (1 - probability)), ir_like(ir, f->seen, 0));
}

static Node *pad_head(Ir *ir, Node *x) {
    Dims sizes = x->sizes;
    sizes.at[3] = ir_int(ir, (sizes.at[3]->min + HEAD_UNIT - 1) / HEAD_UNIT * HEAD_UNIT);
    if (dims_equal(&sizes, &x->sizes))
        return x;
    return ir_pad(ir, x, sizes, dims_filled(4, ir_int(ir, 0)), (Number){0});
}

static Node *find_score(Node *formula) {
    for (int i = 0; i < formula->count; i++)
        if (formula->operands[i]->is_virtual)
            return find_score(formula->operands[i]);
    return formula;
}

Attended flash_attend(Ir *ir, Flash f, Order order) {
    Node *q = pad_head(ir, f.query), *k = pad_head(ir, f.key), *v = pad_head(ir, f.value);
    Node *operands[] = {
        ir_constant(ir, I32, (Dims){0}, (Number){0}), q, k, v, f.kinds, f.seen, f.partial,
        f.keep ? f.keep : ir_like(ir, f.seen, 1)};
    Attributes with = {.constant = number_of(F32, f.scale), .position = f.flags};
    Node *forward = ir_add(ir, (Node){OP_FLASH, .count = COUNT_OF(operands), operands, with});

    Dims sizes = q->sizes;
    sizes.at[3] = v->sizes.at[3];
    Node *raw = ir_result(ir, forward, 0, q->dtype, sizes, strides_in(&sizes, order));
    Node *top = statistic(ir, forward, 1), *log_total = statistic(ir, forward, 2);
    with = (Attributes){.derivative = output_gradient, .context = NEW(ir->arena, Pull)};
    Node *first[] = {raw, q, k, v, top, log_total, find_score(f.seen)};
    Nodes sources = {0};
    for (size_t i = 0; i < LEARNED + f.learned.count; i++)
        PUSH(ir->arena, sources, i < LEARNED ? first[i] : f.learned.at[i - LEARNED]);
    Node *output = ir_derived(ir, with, (int)sources.count, sources.at);

    Node *is_blind = ir_with_number(ir, OP_EQ, log_total, INFINITY, false);
    top = ir_pointwise(ir, OP_WHERE, is_blind, ir_like(ir, top, -INFINITY), top);
    Node *log_sum = ir_pointwise(ir, OP_FMA, log_total, ir_like(ir, top, M_LN2), top);
    log_sum = ir_pointwise(ir, OP_WHERE, is_blind, top, log_sum);
    with.derivative = log_sum_gradient;
    return (Attended){ir_slice(ir, output, 3, ir_int(ir, 0), f.value->sizes.at[3], ir_int(ir, 1)),
                      ir_derived(ir, with, 2, (Node *[]){log_sum, output}), top};
}
