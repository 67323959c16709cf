/* How types, numbers, indices and scalars are written in CUDA. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "daemon/compiler/emit/emitter.h"

#define FORMAT(e, ...) arena_format((e)->ir->arena, __VA_ARGS__)

const char *spell_stored_type(DType dtype) {
    return dtype == F32 ? "float" : dtype == F64 ? "double" : dtype_info(dtype)->name;
}

const char *spell_type(DType dtype) {
    return spell_stored_type(dtype_widened(dtype));
}

const char *spell_scalar_type(const Scalar *scalar) {
    return scalar->kind == SCALAR_ATOM     ? "index"
           : scalar->kind == SCALAR_PHILOX ? "Philox"
                                           : spell_type(scalar->dtype);
}

const char *spell_combiner(Op op) {
    return op == OP_ADD ? "Sum" : op == OP_MUL ? "Product" : op == OP_MAX ? "Maximum" : "Minimum";
}

const char *spell_number(Arena *arena, DType dtype, Number number) {
    if (dtype == BOOL)
        return number.integer ? "true" : "false";
    if (!dtype_is_float(dtype) && number.integer == INT64_MIN)
        return "(-9223372036854775807LL - 1)";
    if (!dtype_is_float(dtype))
        return arena_format(arena, "%s(%" PRId64 ")", spell_type(dtype), number.integer);
    Text text = text_new(arena);
    text_put(&text, signbit(number.real) ? "(-" : "");
    if (isfinite(number.real)) {
        text_add_real(&text, fabs(number.real));
        text_put(&text, dtype == F64 ? "" : "f");
    } else {
        text_add(&text, "%s(%s)", spell_type(dtype),
                 isnan(number.real) ? "NOT_A_NUMBER" : "INFINITE");
    }
    text_put(&text, signbit(number.real) ? ")" : "");
    return text.data;
}

static const char *literal_mark(Arena *arena, DType dtype, uint64_t bits) {
    return arena_format(arena, "%s%" PRIu64 END_MARK, dtype == F32 ? FLOAT_MARK : INDEX_MARK, bits);
}

const char *spell_integer(Emitter *e, const Expr *integer) {
    PUSH(e->ir->arena, e->kernel->integers, integer);
    return FORMAT(e, "n%zu", e->kernel->integers.count - 1);
}

static const char *spell_symbol(Emitter *e, const Atom *atom) {
    EACH (integer, e->kernel->integers)
        if (expr_atom(integer) == atom)
            return FORMAT(e, "n%zu", integer_at);
    return spell_integer(e, e->ir->symbols[atom->symbol]);
}

static const char *spell_operation(Emitter *e, const Atom *atom, const char *type,
                                   const char *(*spell)(Emitter *, const Expr *)) {
    bool plain = atom->a->min >= 0 && atom->b->min > 0;
    const char *function = atom->kind == ATOM_MIN   ? "minimum"
                           : atom->kind == ATOM_MAX ? "maximum"
                           : atom->kind == ATOM_DIV ? (plain ? "quotient" : "floor_quotient")
                                                    : (plain ? "rest" : "floor_rest");
    const char *a = spell(e, atom->a), *b = spell(e, atom->b);
    return FORMAT(e, "%s<%s>(%s, %s)", function, type, a, b);
}

static const char *spell_size(Emitter *e, const Expr *size);

static void print_size_atom(Text *text, const Atom *atom, void *e) {
    text_put(text, atom->a ? spell_operation(e, atom, "i64", spell_size) : spell_symbol(e, atom));
}

static const char *spell_size(Emitter *e, const Expr *size) {
    Text text = text_new(e->ir->arena);
    expr_print_with(&text, size, &(ExprPrinter){print_size_atom, e});
    return text.data;
}

static void print_index_atom(Text *text, const Atom *atom, void *context) {
    Emitter *e = context;
    const Geometry *g = &e->geometry;
    const Expr *const variables[] = {g->x, g->r, g->l, g->c};
    size_t which = 0;
    while (which < COUNT_OF(variables) && atom != expr_atom(variables[which]))
        which++;
    const char *name = NULL;
    EACH (variable, e->listing->variables)
        name = variable->atom == atom ? variable->name : name;
    if (which < COUNT_OF(variables))
        text_add(text, "%c", "xrlc"[which]);
    else if (name)
        text_put(text, name);
    else if (atom->uses & USES_VARIABLE)
        text_put(text, spell_use(e, body_atom(e->body, atom)));
    else
        text_add(text, "index(%s)",
                 atom->a ? spell_operation(e, atom, "i64", spell_size) : spell_symbol(e, atom));
}

static void print_index_number(Text *text, uint64_t magnitude) {
    text_put(text, literal_mark(text->arena, I64, magnitude));
}

const char *spell_index(Emitter *e, const Expr *index) {
    if (!(index->uses & USES_SYMBOL) && (index->min < -INT32_MAX || index->max >= INT32_MAX))
        e->kernel->wide = true;
    Text text = text_new(e->ir->arena);
    expr_print_with(&text, index,
                    &(ExprPrinter){print_index_atom, e, e->in_lanes ? NULL : print_index_number});
    return text.data;
}

static bool is_same_memory(const Fusion *f, const Node *a, const Node *b) {
    if (ir_input_of(a) >= 0)
        return ir_input_of(a) == ir_input_of(b);
    return a == b || f->of[a->id].donor == b || f->of[b->id].donor == a;
}

static const char *spell_buffer_name(const Emitter *e, const KernelBuffer *buffer) {
    size_t position = 0;
    while (e->kernel->buffers.at[position] != buffer)
        position++;
    return FORMAT(e, "p%zu", position);
}

const char *spell_buffer(Emitter *e, Node *node, bool written, bool packed) {
    if (e->body->f->of[node->id].on_chip)
        return "staged";
    KernelBuffer *buffer = NULL;
    EACH (known, e->kernel->buffers)
        buffer = is_same_memory(e->body->f, known->node, node) ? known : buffer;
    if (!buffer) {
        buffer = NEW(e->ir->arena, KernelBuffer);
        buffer->node = node;
        PUSH(e->ir->arena, e->kernel->buffers, buffer);
    }
    buffer->written |= written;
    buffer->packed |= packed;
    return spell_buffer_name(e, buffer);
}

const char *spell_tensor_map(Emitter *e, Node *node, int rows) {
    spell_buffer(e, node->location.base, false, true);
    PUSH(e->ir->arena, e->kernel->maps,
         arena_copy(e->ir->arena, &(KernelMap){node, rows}, sizeof(KernelMap)));
    return FORMAT(e, "m%zu", e->kernel->maps.count - 1);
}

const char *spell_name(Emitter *e, const Scalar *scalar) {
    int *number = &e->placements[scalar->id].number;
    if (!*number)
        *number = ++e->listing->names;
    return FORMAT(e, "%c%d", scalar->kind == SCALAR_ATOM ? 'k' : 'v', *number);
}

const char *spell_subscripts(const Emitter *e, const Scalar *scalar, bool extents) {
    bool lasts = e->placements[scalar->id].kept || scalar->kind == SCALAR_REDUCE;
    const char *chunk = extents ? FORMAT(e, "[%d]", e->geometry.chunks) : "[c]";
    const char *lane = extents ? FORMAT(e, "[%d]", e->geometry.lanes) : "[l]";
    return FORMAT(e, "%s%s", lasts && (scalar->uses & USES_STEP) ? chunk : "",
                  lasts && (scalar->uses & USES_LANE) ? lane : "");
}

static uint32_t bits_of_float(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

const char *spell_use(Emitter *e, const Scalar *scalar) {
    if (scalar->kind == SCALAR_CONSTANT && scalar->dtype == F32)
        return literal_mark(e->ir->arena, F32, bits_of_float((float)scalar->constant.real));
    if (scalar->kind == SCALAR_CONSTANT)
        return spell_number(e->ir->arena, scalar->dtype, scalar->constant);
    return FORMAT(e, "%s%s", spell_name(e, scalar), spell_subscripts(e, scalar, false));
}

/* Only a kernel with a header has these functions. */
static const char *spell_small_integer(Emitter *e, const Scalar *x) {
    const Placement *placement = &e->placements[x->id];
    if (placement->held && placement->lane >= 0 && (x->dtype == I8 || x->dtype == U8))
        return FORMAT(e, "float_of_byte(%s, %d)", placement->held, placement->lane);
    return FORMAT(e, "float_of_small(%s)", spell_use(e, x));
}

/* What a cast to a narrow float rounds. */
static const char *spell_unrounded(Emitter *e, const Scalar *cast) {
    const char *x = spell_use(e, cast->operands[0]);
    bool saturates = cast->dtype == E4M3 && e->ir->session->graph->saturating_e4m3;
    return saturates ? FORMAT(e, "clamp_to_e4m3(%s)", x) : x;
}

const char *spell_for_storing(Emitter *e, const Scalar *value) {
    bool is_rounded_by_put = value->kind == SCALAR_OP && value->op == OP_CAST &&
                             dtype_is_float8(value->dtype) && (value->uses & USES_LANE) &&
                             !e->placements[value->id].kept;
    return is_rounded_by_put ? spell_unrounded(e, value) : spell_use(e, value);
}

static const char *spell_cast(Emitter *e, const Scalar *scalar) {
    DType from = scalar->operands[0]->dtype, to = scalar->dtype;
    const char *x = spell_use(e, scalar->operands[0]);
    if (dtype_widened(to) != to)
        return scalar_is_exact_in(scalar->operands[0], to)
                   ? x
                   : FORMAT(e, "round_to_%s(%s)", dtype_info(to)->name, spell_unrounded(e, scalar));
    if (to == dtype_widened(from))
        return x;
    if (to == F32 && !dtype_is_float(from) && from != BOOL && e->kernel->headers[0] &&
        scalar_integer_bound(scalar->operands[0]) < INT64_MAX)
        return spell_small_integer(e, scalar->operands[0]);
    /* PyTorch wraps a negative float into a u8, where CUDA would give 0. */
    return FORMAT(e, "%s(%s)", spell_type(to),
                  to == U8 && dtype_is_float(from) ? FORMAT(e, "i64(%s)", x) : x);
}

const char *spell_roughly(const Emitter *e, const Scalar *scalar) {
    if (!e->body->is_rough || scalar->kind != SCALAR_OP || scalar->dtype != F32)
        return NULL;
    const Scalar *divisor = scalar->op == OP_DIV ? scalar->operands[1] : NULL;
    if (divisor && divisor->kind == SCALAR_CONSTANT && fabs(logb(divisor->constant.real)) < 100)
        return "$a * (1 / $b)";
    if (divisor && divisor->kind != SCALAR_CONSTANT)
        return "quick_quotient($a, $b)";
    return scalar->op == OP_TANH ? "quick_tanh($a)" : scalar->op == OP_EXP ? "quick_exp($a)" : NULL;
}

static const char *spell_formula(Emitter *e, const Scalar *scalar) {
    const OpInfo *info = op_info(scalar->op);
    DType dtype = scalar->operands[info->operands - 1]->dtype;
    const char *code = spell_roughly(e, scalar);
    code = code ? code : dtype_is_float(dtype) ? info->float_code : info->integer_code;
    Text text = text_new(e->ir->arena);
    for (const char *c = code; *c; c++) {
        if (*c != '$')
            text_add(&text, "%c", *c);
        else if (*++c == 'T')
            text_put(&text, spell_type(dtype));
        else if (*c == 'f')
            text_put(&text, dtype == F32 ? "f" : "");
        else
            text_put(&text, spell_use(e, scalar->operands[*c - 'a']));
    }
    return text.data;
}

static const char *masked(Emitter *e, const Scalar *scalar, const char *value) {
    return scalar->mask ? FORMAT(e, "%s ? %s : 0", spell_use(e, scalar->mask), value) : value;
}

static const char *spell_load(Emitter *e, const Scalar *scalar) {
    const Placement *placement = &e->placements[scalar->id];
    if (placement->held)
        return placement->lane < 0 ? FORMAT(e, "unpack(%s)", placement->held)
                                   : FORMAT(e, "unpack(%s, %d)", placement->held, placement->lane);
    const Expr *first = emitter_find_span(e, scalar).first;
    if (first)
        return FORMAT(e, "unpack(%s_pack, %s)", spell_name(e, scalar),
                      spell_index(e, expr_sub(scalar->index, first)));
    if (emitter_turns_address(e, scalar))
        return FORMAT(e, "unpack(%s_square[l], c)", spell_name(e, scalar));
    const char *buffer = spell_buffer(e, scalar->source, false, false);
    return masked(e, scalar, FORMAT(e, "unpack(%s[%s])", buffer, spell_index(e, scalar->index)));
}

const char *spell_definition(Emitter *e, const Scalar *scalar) {
    const Scalar *x = scalar->operands[0];
    switch (scalar->kind) {
    case SCALAR_ATOM:
        return x ? FORMAT(e, "index(%s)", spell_use(e, x))
                 : spell_operation(e, scalar->atom, "index", spell_index);
    case SCALAR_INDEX: return spell_index(e, scalar->index);
    case SCALAR_SIZE:
        return FORMAT(e, "%s(%s)", scalar->dtype == F64 ? "double_from_bits" : "i64",
                      spell_size(e, scalar->index));
    case SCALAR_TEST: return FORMAT(e, "%s >= 0", spell_index(e, scalar->index));
    case SCALAR_LOAD: return spell_load(e, scalar);
    case SCALAR_PHILOX: {
        const char *seed = spell_use(e, x),
                   *stream = spell_integer(e, ir_int(e->ir, scalar->constant.integer));
        return FORMAT(e, "philox(%s, %s, %s)", seed, stream, spell_index(e, scalar->index));
    }
    case SCALAR_BITS: {
        const char *block = spell_use(e, x);
        return FORMAT(e, "bits_of<%d>(%s, %s)", scalar->dtype == I32 ? 16 : 32, block,
                      spell_index(e, scalar->index));
    }
    case SCALAR_SUM: return FORMAT(e, "sums.of[%" PRId64 "]", scalar->constant.integer);
    case SCALAR_SCORE: return "score";
    case SCALAR_SCAN:
        return FORMAT(e, "scan_warp<%s>(%s, carry)", spell_combiner(scalar->op), spell_use(e, x));
    case SCALAR_SORT: {
        int length = e->geometry.along;
        return FORMAT(e, "sort_team<%d, %d, %d>(%s)", scalar->constant.integer ? length : 2, length,
                      length * e->geometry.across, spell_use(e, x));
    }
    default: break;
    }
    if (scalar->op != OP_CHECK)
        return scalar->op == OP_CAST ? spell_cast(e, scalar) : spell_formula(e, scalar);
    const char *index = spell_use(e, x);
    return masked(e, scalar,
                  FORMAT(e, "check_index(%s, %s%s)", index, spell_size(e, scalar->index),
                         e->body->is_formula ? ", has_strayed" : ""));
}
