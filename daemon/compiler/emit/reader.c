#include "daemon/compiler/emit/reader.h"

#define FORMAT(r, ...) arena_format((r)->e->ir->arena, __VA_ARGS__)

/* One access: a load, and those of the elements after it. */
typedef struct {
    Scalar *first;
    int count;
    bool is_written;
} Fetch;

struct Reader {
    Emitter *e;
    LIST(Scalar *) results; /* none if it stores members */
    bool is_read_once;
    LIST(Fetch *) fetches;
    Fetch **fetch_of; /* by scalar id, and likewise the rest */
    bool *is_needed, *is_defined;
    bool *follows_load, *follows_late_load; /* among what it needs */
};

static bool is_stored(const Reader *r, const Member *member) {
    return r->e->body->f->of[member->node->id].escapes;
}

static void trace_needs(Reader *r) {
    const Body *body = r->e->body;
    EACH (result, r->results)
        r->is_needed[result->id] = true;
    EACH (member, body->members) {
        r->is_needed[member->value->id] |= is_stored(r, member);
        EACH (atom, member->address_needs)
            r->is_needed[atom->id] |= is_stored(r, member);
    }
    for (size_t i = body->scalars.count; i-- > 0;)
        EACH (need, body->scalars.at[i]->needs)
            r->is_needed[need->id] |= r->is_needed[i];
    EACH (scalar, body->scalars) {
        EACH (need, scalar->needs) {
            bool is_load = need->kind == SCALAR_LOAD || need->kind == SCALAR_SUM;
            bool is_late = is_load && (!need->source || need->source->op != OP_INPUT);
            r->follows_load[scalar->id] |= is_load || r->follows_load[need->id];
            r->follows_late_load[scalar->id] |= is_late || r->follows_late_load[need->id];
        }
    }
}

static Scalar **load_at(const Reader *r, Table *loads, const Scalar *like, const Expr *address) {
    const void *key[] = {like->source, like->mask, address};
    return (Scalar **)table_slot(r->e->ir->arena, loads, key, sizeof key);
}

static int64_t constant_term(const Expr *e) {
    const Term *last = e->count ? &e->terms[e->count - 1] : NULL;
    return last && !last->product->degree ? last->factor : 0;
}

/* False unless all of the aligned run of `count` elements around the load is wanted. */
static bool add_fetch(Reader *r, Table *loads, const Scalar *load, int count) {
    const Expr *first = expr_plus(load->index, -(constant_term(load->index) & (count - 1)));
    for (int i = 0; i < count; i++) {
        const Scalar *other = *load_at(r, loads, load, expr_plus(first, i));
        if (!other || r->fetch_of[other->id] || !expr_is_multiple(first, count))
            return false;
    }
    Fetch *fetch = NEW(r->e->ir->arena, Fetch);
    *fetch = (Fetch){*load_at(r, loads, load, first), count};
    for (int i = 0; i < count; i++) {
        int id = (*load_at(r, loads, load, expr_plus(first, i)))->id;
        r->fetch_of[id] = fetch;
        r->e->placements[id] = (Placement){.held = FORMAT(r, "held.load%zu", r->fetches.count),
                                           .lane = count > 1 ? i : -1};
    }
    PUSH(r->e->ir->arena, r->fetches, fetch);
    return true;
}

/* A lone load at an address that others give, as from a table of values, is left to the arithmetic.
 */
static void find_fetches(Reader *r) {
    const Body *body = r->e->body;
    Table loads = {0};
    EACH (scalar, body->scalars)
        if (scalar->kind == SCALAR_LOAD && r->is_needed[scalar->id])
            *load_at(r, &loads, scalar, scalar->index) = scalar;
    EACH (load, body->scalars) {
        if (load->kind != SCALAR_LOAD || !r->is_needed[load->id])
            continue;
        int bytes = dtype_info(load->dtype)->bytes;
        bool may_be_wide = bytes <= 4 && emitter_is_aligned(r->e, load->source) &&
                           !(body->pairs && r->follows_load[load->id]);
        for (int count = ALIGNMENT / bytes; may_be_wide && count > 1 && count * bytes >= 4;
             count /= 2)
            may_be_wide = !r->fetch_of[load->id] && !add_fetch(r, &loads, load, count);
        if (!r->fetch_of[load->id] && !r->follows_load[load->id])
            add_fetch(r, &loads, load, 1);
    }
}

static Reader *complete(Reader *r, const Emitter *whole, Body *body) {
    Arena *arena = whole->ir->arena;
    size_t count = body->scalars.count;
    r->e = emitter_for_body(whole, body);
    r->fetch_of = NEW_ARRAY(arena, Fetch *, count);
    r->is_needed = NEW_ARRAY(arena, bool, count);
    r->follows_load = NEW_ARRAY(arena, bool, count);
    r->follows_late_load = NEW_ARRAY(arena, bool, count);
    reader_forget_scalars(r);
    trace_needs(r);
    find_fetches(r);
    return r;
}

Reader *reader_of_runs(const Emitter *whole, Runs runs) {
    Reader *r = NEW(whole->ir->arena, Reader);
    Body *body = body_new(whole->body->f, whole->group->anchor);
    body->lanes = runs.lanes;
    r->is_read_once = runs.is_read_once;
    for (int i = 0; i < runs.count * runs.lanes; i++) {
        Dims index = runs.starts[i / runs.lanes];
        index.at[runs.dim] = expr_plus(index.at[runs.dim], i % runs.lanes);
        PUSH(whole->ir->arena, r->results, body_evaluate(body, runs.node, &index, NULL));
    }
    return complete(r, whole, body);
}

Reader *reader_of_formulas(const Emitter *whole, Node **nodes, int count, const Dims *index,
                           bool is_rough) {
    Reader *r = NEW(whole->ir->arena, Reader);
    Body *body = body_new(whole->body->f, whole->group->anchor);
    body->is_formula = true;
    body->is_rough = is_rough;
    for (int i = 0; i < count; i++)
        PUSH(whole->ir->arena, r->results, body_evaluate(body, nodes[i], index, NULL));
    return complete(r, whole, body);
}

Reader *reader_of_members(const Emitter *whole, Body *body) {
    return complete(NEW(whole->ir->arena, Reader), whole, body);
}

int reader_count_bytes(const Reader *r) {
    int bytes = 0;
    EACH (fetch, r->fetches)
        bytes += fetch->count * dtype_info(fetch->first->dtype)->bytes;
    return bytes;
}

int reader_weigh(const Reader *r) {
    int weight = 0;
    EACH (scalar, r->e->body->scalars)
        if (r->is_needed[scalar->id] && scalar->kind != SCALAR_CONSTANT &&
            scalar->kind != SCALAR_VARIABLE)
            weight += spell_roughly(r->e, scalar) ? 1 : scalar_weight(scalar);
    return weight;
}

static bool is_early(const Reader *r, const Scalar *load) {
    return load->source->op == OP_INPUT && !r->follows_late_load[load->id];
}

bool reader_is_early(const Reader *r) {
    EACH (scalar, r->e->body->scalars)
        if (scalar->kind == SCALAR_LOAD && r->is_needed[scalar->id] && !is_early(r, scalar))
            return false;
    return true;
}

const char *reader_fields(const Reader *r) {
    Text text = text_new(r->e->ir->arena);
    EACH (fetch, r->fetches) {
        const char *type = spell_stored_type(fetch->first->dtype);
        text_add(&text, " %s load%zu;",
                 fetch->count > 1 ? FORMAT(r, "Chunk<%s, %d>", type, fetch->count) : type,
                 fetch_at);
    }
    return text.data;
}

void reader_forget_scalars(Reader *r) {
    r->is_defined = NEW_ARRAY(r->e->ir->arena, bool, r->e->body->scalars.count);
}

static void define(Reader *r, const Scalar *scalar);

static void write_fetch(Reader *r, Fetch *fetch) {
    if (fetch->is_written)
        return;
    fetch->is_written = true;
    Emitter *e = r->e;
    const Scalar *load = fetch->first;
    EACH (need, load->needs)
        define(r, need);
    const char *buffer = spell_buffer(e, load->source, false, fetch->count > 1);
    const char *address = FORMAT(r, "%s + (%s)", buffer, spell_index(e, load->index));
    const char *held = e->placements[load->id].held;
    const char *mask = load->mask ? spell_use(e, load->mask) : "true";
    bool is_once = r->is_read_once && !e->body->f->of[load->source->id].on_chip;
    if (fetch->count > 1)
        line(e, "%s = load_chunk<%d, %s>(%s, %s);", held, fetch->count, is_once ? "true" : "false",
             address, mask);
    else
        line(e, "%s = load_element(%s, %s);", held, address, mask);
}

static void define(Reader *r, const Scalar *scalar) {
    if (r->is_defined[scalar->id] || scalar->kind == SCALAR_CONSTANT ||
        scalar->kind == SCALAR_VARIABLE)
        return;
    r->is_defined[scalar->id] = true;
    if (r->fetch_of[scalar->id])
        write_fetch(r, r->fetch_of[scalar->id]);
    else
        EACH (need, scalar->needs)
            define(r, need);
    emit_definition(r->e, scalar);
}

void reader_emit_fetches(Reader *r, bool only_early) {
    EACH (fetch, r->fetches)
        if (!only_early || is_early(r, fetch->first))
            write_fetch(r, fetch);
}

/* Two results in a word. They may lie so already, and else are rounded together. */
static const char *spell_pair(Reader *r, Scalar *const *pair) {
    const Placement *first = &r->e->placements[pair[0]->id],
                    *second = &r->e->placements[pair[1]->id];
    if (first->held && r->fetch_of[pair[0]->id] == r->fetch_of[pair[1]->id] &&
        first->lane % 2 == 0 && second->lane == first->lane + 1)
        return FORMAT(r, "%s.words[%d]", first->held, first->lane / 2);
    const char *floats[2];
    for (int i = 0; i < 2; i++) {
        bool is_cast = pair[i]->kind == SCALAR_OP && pair[i]->op == OP_CAST;
        const Scalar *unrounded = is_cast ? pair[i]->operands[0] : pair[i];
        define(r, unrounded);
        floats[i] = spell_use(r->e, unrounded);
    }
    return FORMAT(r, "round_pair<%s>(%s, %s)", spell_stored_type(pair[0]->dtype), floats[0],
                  floats[1]);
}

static const char *spell_bits(Reader *r, const Scalar *result) {
    define(r, result);
    return FORMAT(r, "bits_of_float(%s)", spell_use(r->e, result));
}

static void return_results(Reader *r) {
    Emitter *e = r->e;
    const Scalar *first = r->results.at[0];
    if (r->results.count == 1) {
        define(r, first);
        line(e, "return %s;", spell_use(e, first));
        return;
    }
    line(e, "Chunk<%s, %zu> out;", spell_stored_type(first->dtype), r->results.count);
    size_t per_word = first->dtype == F32 ? 1 : 2;
    for (size_t i = 0; i < r->results.count; i += per_word) {
        const char *word =
            per_word == 1 ? spell_bits(r, r->results.at[i]) : spell_pair(r, &r->results.at[i]);
        line(e, "out.words[%zu] = %s;", i / per_word, word);
    }
    line(e, "return out;");
}

/* Every load comes before the first store, which may be to the same input. */
static void store_members(Reader *r) {
    EACH (scalar, r->e->body->scalars)
        if (r->is_needed[scalar->id])
            define(r, scalar);
    EACH (member, r->e->body->members)
        if (is_stored(r, member))
            emit_store(r->e, member, &(Access){0});
}

void reader_emit_results(Reader *r) {
    reader_emit_fetches(r, false);
    (r->results.count ? return_results : store_members)(r);
}

void reader_emit_function(Reader *r) {
    line(r->e, "struct {%s } held;", reader_fields(r));
    reader_emit_results(r);
}
