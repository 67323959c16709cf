/* Tiles, for pointwise work that a flat index serves badly. The numbers were tuned on an H200. */
#include "daemon/compiler/schedule/schedule.h"

enum {
    THREADS = 256,
    FLAT_THREADS = 128,
    LEAST_ELEMENTS = 1 << 20, /* with fewer, the launch is most of the time */
    BYTES_IN_FLIGHT = 32,     /* for each thread, to keep memory busy */
    MAX_TURNS = 8,
    LONG_ROW = 2048,
};

/* What the loads show of rows among the elements. Each is a row's length, or NULL. */
typedef struct {
    const Expr *transposed;             /* a large tensor runs across these rows */
    const Expr *repeated;               /* small tensors are read again for each of these */
    const Expr *divided;                /* some index is the number of such a row */
    int streamed_bytes, repeated_bytes; /* for each element */
} Survey;

/* The divisor, if the atom is this operation on the element's number. */
static const Expr *divisor_in(const Body *body, const Atom *atom, AtomKind kind) {
    bool matches = atom && atom->kind == kind && atom->a == body->row;
    return matches && !(atom->b->uses & USES_VARIABLE) ? atom->b : NULL;
}

/* The length of the rows along whose number the address advances by 1. */
static const Expr *find_transposed(const Body *body, const Expr *address) {
    for (int i = 0; i < address->count; i++) {
        const Term *term = &address->terms[i];
        const Atom *atom =
            term->factor == 1 && term->product->degree == 1 ? term->product->atoms[0] : NULL;
        const Expr *length =
            divisor_in(body, atom && atom->kind == ATOM_MOD ? expr_atom(atom->a) : atom, ATOM_DIV);
        if (length)
            return length;
    }
    return NULL;
}

static Survey survey(const Body *body) {
    Survey found = {0};
    Table seen = {0};
    const Program *p = body->f->p;
    EACH (scalar, body->scalars) {
        const Expr *length = divisor_in(body, scalar->atom, ATOM_DIV);
        found.divided = found.divided ? found.divided : length;
        if (scalar->kind != SCALAR_LOAD)
            continue;
        int bytes = dtype_info(scalar->dtype)->bytes;
        void **is_seen = table_slot(p->arena, &seen, &scalar->source, sizeof(Node *));
        if (expr_hint(ir_numel(p, scalar->source)) >= expr_hint(body->rows) / 4) {
            found.streamed_bytes += *is_seen ? 0 : bytes;
            found.transposed =
                found.transposed ? found.transposed : find_transposed(body, scalar->index);
        } else if ((length = divisor_in(body, expr_atom(scalar->index), ATOM_MOD))) {
            found.repeated = length;
            found.repeated_bytes += bytes;
        }
        *is_seen = scalar;
    }
    return found;
}

/* `along` is for a domain that is large both ways. A thin one gets a tile of its own shape. */
static void cut(Schedule *s, const Body *body, const Expr *length, int along, Tile tile) {
    s->kind = SCHEDULE_TILE;
    s->tile = tile;
    s->steps = expr_over(length, s->lanes);
    s->rows =
        expr_over(expr_div(body->rows, length), tile.order == TURNS_ADJACENT ? tile.turns : 1);
    int64_t rows = expr_hint(s->rows) / (tile.order == TURNS_ACROSS ? tile.turns : 1);
    while (along > tile.strip && along > expr_hint(s->steps))
        along /= 2;
    while (along < THREADS && THREADS / along > rows)
        along *= 2;
    s->along = along;
    s->across = THREADS / along;
}

static bool divides(const Body *body, const Expr *length, int64_t shortest) {
    return length && length->min > 0 && expr_hint(length) >= shortest &&
           expr_mul(expr_div(body->rows, length), length) == body->rows;
}

/* A thread takes a square, so its accesses are wide in both directions. Failing that, a warp's
 * narrow ones still fill most of each sector. */
static void transpose(Schedule *s, const Body *body, const Expr *length) {
    while (!expr_is_multiple(length, s->lanes))
        s->lanes /= 2;
    bool is_square = s->lanes > 1 && expr_is_multiple(expr_div(body->rows, length), s->lanes);
    cut(s, body, length, 16,
        is_square ? (Tile){s->lanes, TURNS_ADJACENT, 4} : (Tile){4, TURNS_ACROSS, 8});
}

static int count_turns(const Survey *found, int lanes) {
    int bytes = found->streamed_bytes * lanes;
    return bytes ? schedule_power_of_two(BYTES_IN_FLIGHT / bytes, 1, MAX_TURNS) : 1;
}

/* Threads past a tile's edge repeat the work of others, which a kernel that changes its inputs must
 * not do. */
static bool changes_memory(const Body *body) {
    EACH (member, body->members)
        if (member->node->op == OP_WRITE || member->node->op == OP_SCATTER)
            return true;
    return false;
}

void schedule_tile(Schedule *s, const Body *body) {
    if (expr_hint(body->rows) < LEAST_ELEMENTS || changes_memory(body))
        return;
    Survey found = survey(body);
    int64_t unit = (int64_t)s->lanes * 8; /* eight threads' packs fill a line of the cache */
    if (divides(body, found.transposed, WARP)) {
        transpose(s, body, found.transposed);
    } else if (found.repeated_bytes >= 2 * found.streamed_bytes &&
               divides(body, found.repeated, unit) && expr_is_multiple(found.repeated, unit)) {
        int along = 8;
        while (along < THREADS && expr_is_multiple(found.repeated, (int64_t)s->lanes * along * 2))
            along *= 2;
        cut(s, body, found.repeated, along, (Tile){4, TURNS_ACROSS, along});
    } else if (divides(body, found.divided, LONG_ROW) &&
               !expr_is_multiple(found.divided, s->lanes)) {
        s->lanes = 1;
        cut(s, body, found.divided, THREADS, (Tile){count_turns(&found, 1), TURNS_ALONG, THREADS});
    } else if (count_turns(&found, s->lanes) > 1) {
        Tile tile = {count_turns(&found, s->lanes), TURNS_ALONG, FLAT_THREADS};
        *s = (Schedule){SCHEDULE_TILE,   s->lanes,     1,
                        FLAT_THREADS,    .tile = tile, .rows = expr_int(s->rows->algebra, 1),
                        .steps = s->rows};
    }
}
