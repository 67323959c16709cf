/* Upsampling, which also shrinks: each element of the result is a weighted sum of a few *taps* of
 * the input. Coordinates are worked out as eager's CUDA kernels do, rounding for rounding. */
#include <math.h>

#include "daemon/compiler/lower/window.h"

typedef enum { NEAREST, NEAREST_EXACT, LINEAR, CUBIC } Mode;

/* Up to this size, float32 gets a coordinate right to within a quarter of an element. */
enum { MAX_COLLECTED = 1 << 18 };

/* The dimensions after the batch and the channels are resized. */
enum { FIRST = 2 };

typedef struct {
    Ir *ir;
    Mode mode;
    DType work;   /* of coordinates and weights */
    bool aligned; /* the centres of the corners meet, and not their edges */
    Dims from, to;
    double factors[FIRST + MAX_SPATIAL]; /* 0 where the sizes give it */
} Resize;

typedef struct {
    Node *index, *weight;
} Taps;

/* Along each dimension. */
static int count_taps(const Resize *r) {
    return r->mode == CUBIC ? 4 : r->mode == LINEAR ? 2 : 1;
}

/* Place p of the result lies at (p + shift_out) * step - shift_in in the input. */
static double shift_out(const Resize *r) {
    return r->aligned || r->mode == NEAREST ? 0 : 0.5;
}

static double shift_in(const Resize *r) {
    return r->mode >= LINEAR ? shift_out(r) : 0;
}

static Node *step_along(const Resize *r, int d) {
    Ir *ir = r->ir;
    if (r->factors[d])
        return ir_constant(ir, r->work, (Dims){0}, number_of(r->work, 1 / r->factors[d]));
    const Expr *from = expr_plus(r->from.at[d], -r->aligned);
    const Expr *to = expr_max(expr_plus(r->to.at[d], -r->aligned), ir_int(ir, 1));
    return op2(r, OP_DIV, cast(r, ir_size(ir, from), r->work), cast(r, ir_size(ir, to), r->work));
}

static Node *multiply_add(const Resize *r, Node *a, Node *b, double c) {
    return ir_pointwise(r->ir, OP_FMA, a, b, like(r, a, c));
}

/* Keys's cubic, with a = -0.75, at a distance of up to 2. */
static Node *cubic_weight(const Resize *r, Node *distance, Node *is_inner) {
    Node *inner = mul(r, multiply_add(r, distance, like(r, distance, 1.25), -2.25), distance);
    Node *outer = multiply_add(r, distance, like(r, distance, -0.75), 3.75);
    return where(r, is_inner, multiply_add(r, inner, distance, 1),
                 multiply_add(r, multiply_add(r, outer, distance, -6), distance, 3));
}

/* Tap number `tap` of `place` in the result's dimension d. The two broadcast together. */
static Taps taps_of(const Resize *r, int d, Node *place, Node *tap) {
    Node *centre = opk(r, OP_ADD, cast(r, place, r->work), shift_out(r));
    Node *at = multiply_add(r, centre, step_along(r, d), -shift_in(r));
    at = r->mode == LINEAR ? opk(r, OP_MAX, at, 0) : at;
    Node *below = op1(r, OP_FLOOR, at), *offset = opk(r, OP_SUB, tap, r->mode == CUBIC);
    Node *index = clamp_index(r->ir, op2(r, OP_ADD, cast(r, below, I64), offset), r->from.at[d]);
    if (r->mode < LINEAR)
        return (Taps){index, like(r, at, 1)};
    Node *past = op2(r, OP_SUB, at, below), *side = cast(r, offset, r->work);
    if (r->mode == LINEAR)
        return (Taps){index, where(r, opk(r, OP_EQ, side, 0), kop(r, OP_SUB, 1, past), past)};
    Node *is_inner = opk(r, OP_LT, op1(r, OP_ABS, opk(r, OP_SUB, side, 0.5)), 1);
    return (Taps){index, cubic_weight(r, op1(r, OP_ABS, op2(r, OP_SUB, past, side)), is_inner)};
}

/* One gather for all the dimensions, so that nothing half resized is stored. */
static Node *interpolate(const Resize *r, Node *x) {
    Ir *ir = r->ir;
    int rank = r->to.rank, resized = rank - FIRST;
    Dims taps = dims_filled(resized, ir_int(ir, count_taps(r))), sizes = dims_join(&r->to, &taps);
    Node *indices[MAX_DIMS] = {ir_iota(ir, sizes, 0), ir_iota(ir, sizes, 1)}, *weights[MAX_DIMS];
    for (int d = FIRST; d < rank; d++) {
        Taps t = taps_of(r, d, counting(ir, r->to.at[d], sizes.rank - 1 - d),
                         counting(ir, taps.at[0], rank - 1 - d));
        indices[d] = ir_check(ir, t.index, r->from.at[d]);
        weights[d] = t.weight;
    }
    Node *terms = ir_gather(ir, x, sizes, indices);
    for (int d = FIRST; r->mode >= LINEAR && d < rank; d++)
        terms = mul(r, terms, weights[d]);
    return sum_away(ir, terms, axes_all(resized) << rank);
}

/* How many times the result has each element along d, if a view can say so; else 0. Other factors
 * than powers of two have a reciprocal that rounds. */
static int64_t count_copies(const Resize *r, int d) {
    for (int64_t copies = 1; r->mode < LINEAR && copies <= MAX_COLLECTED; copies *= 2)
        if (r->to.at[d] == expr_times(r->from.at[d], copies))
            return !r->factors[d] || r->factors[d] == (double)copies ? copies : 0;
    return 0;
}

/* NULL unless the result is made of whole copies. */
static Node *repeat_elements(const Resize *r, Node *x) {
    Dims once = dims_range(&r->from, 0, FIRST), spread = once;
    for (int d = FIRST; d < r->from.rank; d++) {
        int64_t copies = count_copies(r, d);
        if (!copies)
            return NULL;
        once = dims_join(&once, &DIMS(r->from.at[d], ir_int(r->ir, 1)));
        spread = dims_join(&spread, &DIMS(r->from.at[d], ir_int(r->ir, copies)));
    }
    return ir_reshape(r->ir, ir_expand(r->ir, ir_reshape(r->ir, x, once), spread), r->to);
}

/* Whether the places that tap an element are known to lie in a short run. They do not if a factor
 * takes the result past the input's end. */
static bool can_collect(const Resize *r) {
    for (int d = FIRST; d < r->to.rank; d++) {
        const Expr *from = r->from.at[d], *to = r->to.at[d];
        if (!expr_is_constant(from) || !expr_is_constant(to) || to->min > MAX_COLLECTED ||
            (r->factors[d] && (double)to->min > (double)from->min * r->factors[d]))
            return false;
    }
    return true;
}

/* [elements, run, 1...]: for each element, a run of places with all those that tap it. It has a
 * quarter of a place to spare at each end. */
static Node *runs_of(const Resize *r, int d, Node *element, int after) {
    double from = (double)r->from.at[d]->min, to = (double)r->to.at[d]->min;
    double factor = r->factors[d] ? r->factors[d] : (to - r->aligned) / fmax(from - r->aligned, 1);
    double length = from == 1 ? to : fmin(ceil(count_taps(r) * factor + 0.5), to);
    int reach = count_taps(r) / 2;
    Node *edge = opk(r, OP_ADD, cast(r, element, F32), shift_in(r) - reach);
    Node *first =
        op1(r, OP_CEIL, multiply_add(r, edge, like(r, edge, factor), -shift_out(r) - 0.25));
    first = opk(r, OP_MIN, opk(r, OP_MAX, first, 0), to - length);
    return op2(r, OP_ADD, cast(r, first, I64),
               counting(r->ir, ir_int(r->ir, (int64_t)length), after));
}

/* The input's gradient. Each element collects its own, so there are no atomic additions. */
static Node *collect(const Resize *r, Node *g) {
    Ir *ir = r->ir;
    for (int d = FIRST; d < r->to.rank; d++) {
        int after = r->to.rank - 1 - d;
        Node *element = counting(ir, r->from.at[d], after + 1);
        Node *places = runs_of(r, d, element, after), *weight = NULL, *is_tapped = NULL;
        for (int tap = 0; tap < count_taps(r); tap++) {
            Taps t = taps_of(r, d, places, ir_size(ir, ir_int(ir, tap)));
            Node *hits = op2(r, OP_EQ, t.index, element);
            Node *share = where(r, hits, t.weight, like(r, t.weight, 0));
            weight = tap ? op2(r, OP_ADD, weight, share) : share;
            is_tapped = tap ? op2(r, OP_OR, is_tapped, hits) : hits;
        }
        Node *terms = windows_at(ir, g, d, places);
        terms = r->mode >= LINEAR ? mul(r, terms, weight) : terms;
        g = sum_away(ir, where(r, is_tapped, terms, like(r, terms, 0)), 2u << d);
    }
    return g;
}

/* Operands: the result and the input. */
static Node *upsample_gradient(Pullback *d, int operand) {
    return operand ? collect(d->node->with.context, d->g) : NULL;
}

/* Whether dimension d may grow just `times` times, though its factor says otherwise. */
static bool may_round_to(const Resize *r, int d, int times) {
    double excess = r->factors[d] - times;
    if (!r->factors[d] || !excess)
        return false;
    return r->to.at[d] == expr_times(r->from.at[d], times) ||
           (!expr_is_constant(r->to.at[d]) && excess > 0 &&
            excess * (double)r->from.at[d]->min < 1);
}

/* Argument 1 has the result's sizes. `align_corners` or else the factors start at `position`. */
static Resize read_resize(CallSite *s, Dims from, int position) {
    Dims kept = dims_range(&from, 0, FIRST), resized = arg_sizes(s, 1);
    if (!resized.rank || resized.rank > MAX_SPATIAL || from.rank != FIRST + resized.rank)
        INVALID(s,
                "it needs a size for each dimension after the channels, of which it takes 1 to 3");
    Resize r = {s->ir, (Mode)s->rule->variant, F32, .from = from, dims_join(&kept, &resized)};
    if (r.mode >= LINEAR) {
        r.work = arg_float(s, 0)->dtype;
        r.aligned = arg_bool(s, position++, false);
    }
    for (int d = FIRST; d < from.rank; d++) {
        if (from.at[d]->min < 1 || r.to.at[d]->max < 1)
            INVALID(s, "dimension %d may be empty", d);
        r.factors[d] = r.aligned ? 0 : fmax(arg_real(s, position++, 0), 0);
        if (may_round_to(&r, d, 1) || (r.mode == NEAREST && may_round_to(&r, d, 2)))
            UNSUPPORTED(s, "only some of eager's kernels heed a factor so near a whole number");
    }
    return r;
}

static Node *upsample(CallSite *s) {
    Node *given = arg_tensor(s, 0), *x = widen(s, given);
    Resize r = read_resize(s, x->sizes, 2);
    if (dims_equal(&r.from, &r.to))
        return given;
    Node *y = repeat_elements(&r, x);
    if (y)
        return cast(s, y, given->dtype);
    y = interpolate(&r, x);
    if (s->lineage && can_collect(&r)) {
        Attributes with = {.derivative = upsample_gradient,
                           .context = arena_copy(s->ir->arena, &r, sizeof r)};
        y = ir_derived(s->ir, with, 2, (Node *[]){y, x});
    }
    return cast(s, y, given->dtype);
}

static Node *upsample_backward(CallSite *s) {
    Node *g = arg_float(s, 0);
    Resize r = read_resize(s, arg_sizes(s, 2), 3);
    if (!dims_equal(&g->sizes, &r.to))
        INVALID(s, "the gradient must have the sizes %s", dims_text(s->ir->arena, &r.to));
    if (!can_collect(&r))
        UNSUPPORTED(s, "a size is symbolic, very large, or more than its factor gives");
    return cast(s, dims_equal(&r.from, &r.to) ? g : collect(&r, g), arg_tensor(s, 0)->dtype);
}

/* A kernel is called after the first name in a row. */
const Rule upsample_rules[] = {
    {"upsample_nearest2d upsample_nearest1d upsample_nearest3d", 5, upsample, .variant = NEAREST},
    {"_upsample_nearest_exact2d _upsample_nearest_exact1d _upsample_nearest_exact3d", 5, upsample,
     .variant = NEAREST_EXACT},
    {"upsample_bilinear2d upsample_linear1d upsample_trilinear3d", 6, upsample, .variant = LINEAR},
    {"upsample_bicubic2d", 5, upsample, .variant = CUBIC},
    {"upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward", 6,
     upsample_backward, .variant = NEAREST},
    {"_upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward "
     "_upsample_nearest_exact3d_backward",
     6, upsample_backward, .variant = NEAREST_EXACT},
    {"upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward", 7,
     upsample_backward, .variant = LINEAR},
    {"upsample_bicubic2d_backward", 6, upsample_backward, .variant = CUBIC},
    {0},
};
