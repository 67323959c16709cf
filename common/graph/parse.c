/* Reads the text form by recursive descent. Names of values and symbols end here: the graph has
 * only their positions. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/graph/graph.h"
#include "common/graph/lexer.h"
#include "common/table.h"

enum { MAX_NESTING = 64 };

typedef struct {
    Arena *arena;
    Lexer *lexer;
    Graph *graph;
    LIST(int) lines;
    Table names; /* "%x" to its value's number, "n" to its symbol's Size; both as int64_t */
    uint32_t values;
    int nesting;
    bool has_output;
} Parser;

static int64_t **name_slot(Parser *p, const char *name) {
    return (int64_t **)table_slot(p->arena, &p->names, name, strlen(name));
}

static void define(Parser *p, const char *name, int64_t meaning) {
    int64_t **slot = name_slot(p, name);
    if (*slot)
        lexer_fail(p->lexer, "%.40s is defined twice", name);
    *slot = arena_copy(p->arena, &meaning, sizeof meaning);
}

static int64_t parse_name(Parser *p, TokenKind kind, const char *description) {
    if (p->lexer->token.kind != kind)
        lexer_fail_expecting(p->lexer, description);
    const int64_t *meaning = *name_slot(p, p->lexer->token.text);
    if (!meaning)
        lexer_fail(p->lexer, "%.40s is not defined", p->lexer->token.text);
    lexer_take(p->lexer);
    return *meaning;
}

static uint32_t parse_value(Parser *p) {
    return (uint32_t)parse_name(p, TOKEN_VALUE, "a value such as %x");
}

static int64_t parse_digits(Parser *p, bool negative) {
    const char *digits = lexer_expect_kind(p->lexer, TOKEN_INTEGER, "an integer").text;
    errno = 0;
    uint64_t magnitude = strtoull(digits, NULL, 10);
    if (errno || magnitude > (uint64_t)INT64_MAX + negative)
        lexer_fail(p->lexer, "%.40s does not fit in 64 bits", digits);
    return (int64_t)(negative ? 0 - magnitude : magnitude);
}

static int64_t parse_integer(Parser *p) {
    return parse_digits(p, lexer_accept(p->lexer, "-"));
}

/* Sizes */

static Size make(Parser *p, Gcd__SizeExpr__Op op, int64_t a, int64_t b) {
    return size_append(p->arena, &p->graph->exprs, &p->graph->n_exprs, op, a, b);
}

static Size make_constant(Parser *p, int64_t value) {
    return value >= 0 ? value : make(p, GCD__SIZE_EXPR__OP__CONSTANT, value, 0);
}

static Size parse_size(Parser *p);

static Size parse_factor(Parser *p) {
    Lexer *lexer = p->lexer;
    if (lexer->token.kind == TOKEN_INTEGER || lexer_sees(lexer, "-"))
        return make_constant(p, parse_integer(p));
    bool is_min = lexer_accept(lexer, "min"), is_call = is_min || lexer_accept(lexer, "max");
    if (!is_call && !lexer_sees(lexer, "("))
        return parse_name(p, TOKEN_NAME, "a size");

    if (++p->nesting > MAX_NESTING)
        lexer_fail(lexer, "a size is nested over %d deep", MAX_NESTING);
    lexer_expect(lexer, "(");
    Size size = parse_size(p);
    if (is_call) {
        lexer_expect(lexer, ",");
        size = make(p, is_min ? GCD__SIZE_EXPR__OP__MIN : GCD__SIZE_EXPR__OP__MAX, size,
                    parse_size(p));
    }
    lexer_expect(lexer, ")");
    p->nesting--;
    return size;
}

static Size finish_product(Parser *p, Size size) {
    for (;;) {
        if (lexer_accept(p->lexer, "*"))
            size = make(p, GCD__SIZE_EXPR__OP__MUL, size, parse_factor(p));
        else if (lexer_accept(p->lexer, "//"))
            size = make(p, GCD__SIZE_EXPR__OP__FLOOR_DIV, size, parse_factor(p));
        else if (lexer_accept(p->lexer, "%"))
            size = make(p, GCD__SIZE_EXPR__OP__MOD, size, parse_factor(p));
        else
            return size;
    }
}

static Size finish_size(Parser *p, Size first_factor) {
    Size size = finish_product(p, first_factor);
    for (bool minus; (minus = lexer_accept(p->lexer, "-")) || lexer_accept(p->lexer, "+");) {
        Size term = finish_product(p, parse_factor(p));
        if (minus)
            term = make(p, GCD__SIZE_EXPR__OP__MUL, make_constant(p, -1), term);
        size = make(p, GCD__SIZE_EXPR__OP__ADD, size, term);
    }
    return size;
}

static Size parse_size(Parser *p) {
    return finish_size(p, parse_factor(p));
}

/* Whether a bracketed list has another element; takes the comma or the closing bracket. */
static bool list_goes_on(Parser *p, size_t count, const char *close) {
    if (count && !lexer_sees(p->lexer, close) && !lexer_accept(p->lexer, ","))
        lexer_fail_expecting(p->lexer, arena_format(p->arena, "',' or '%s'", close));
    return !lexer_accept(p->lexer, close);
}

/* Types and arguments */

static DType seen_dtype(const Parser *p) {
    return p->lexer->token.kind == TOKEN_NAME ? dtype_named(p->lexer->token.text) : NO_DTYPE;
}

static Type *parse_type(Parser *p) {
    Type *type = MESSAGE(p->arena, type);
    type->dtype = (Gcd__DType)seen_dtype(p);
    if (!type->dtype)
        lexer_fail_expecting(p->lexer,
                             "a dtype (bool, u8, i8, i16, i32, i64, f16, bf16, f32, f64)");
    lexer_take(p->lexer);
    lexer_expect(p->lexer, "[");
    while (list_goes_on(p, type->n_sizes, "]"))
        ADD(p->arena, type, sizes, parse_size(p));
    if (lexer_accept(p->lexer, "{")) {
        while (list_goes_on(p, type->n_strides, "}"))
            ADD(p->arena, type, strides, parse_size(p));
        if (type->n_strides != type->n_sizes)
            lexer_fail(p->lexer, "%zu sizes with %zu strides", type->n_sizes, type->n_strides);
    }
    if (lexer_accept(p->lexer, "+"))
        type->offset = parse_size(p);
    if (lexer_accept(p->lexer, "in")) {
        type->storage_case = GCD__TYPE__STORAGE_SHARES;
        type->shares = parse_value(p);
    }
    return type;
}

static void parse_number(Parser *p, Item *item) {
    Lexer *lexer = p->lexer;
    bool negative = lexer_accept(lexer, "-");
    if (lexer->token.kind == TOKEN_REAL || lexer_sees(lexer, "inf") || lexer_sees(lexer, "nan")) {
        item->kind_case = GCD__ITEM__KIND_REAL;
        item->real = (negative ? -1 : 1) * text_read_real(lexer_take(lexer).text, NULL);
    } else if (negative || lexer->token.kind == TOKEN_INTEGER) {
        item->kind_case = GCD__ITEM__KIND_INTEGER;
        item->integer = parse_digits(p, negative);
        if (lexer->token.kind == TOKEN_MARK && strchr("+-*/%", lexer->token.text[0])) {
            item->kind_case = GCD__ITEM__KIND_SIZE;
            item->size = finish_size(p, make_constant(p, item->integer));
        }
    } else if (lexer->token.kind == TOKEN_NAME || lexer_sees(lexer, "(")) {
        item->kind_case = GCD__ITEM__KIND_SIZE;
        item->size = parse_size(p);
    } else {
        lexer_fail_expecting(lexer, "an argument");
    }
}

static Item *parse_item(Parser *p) {
    Lexer *lexer = p->lexer;
    Item *item = MESSAGE(p->arena, item);
    if (lexer->token.kind == TOKEN_VALUE) {
        item->kind_case = GCD__ITEM__KIND_VALUE;
        item->value = parse_value(p);
    } else if (lexer->token.kind == TOKEN_STRING) {
        item->kind_case = GCD__ITEM__KIND_WORD;
        item->word = lexer_take(lexer).text;
    } else if (lexer_sees(lexer, "true") || lexer_sees(lexer, "false")) {
        item->kind_case = GCD__ITEM__KIND_BOOLEAN;
        item->boolean = lexer_take(lexer).text[0] == 't';
    } else if (seen_dtype(p)) {
        item->kind_case = GCD__ITEM__KIND_DTYPE;
        item->dtype = (Gcd__DType)dtype_named(lexer_take(lexer).text);
    } else if (lexer_accept(lexer, "real")) {
        item->kind_case = GCD__ITEM__KIND_REAL_BITS;
        lexer_expect(lexer, "(");
        item->real_bits = parse_size(p);
        lexer_expect(lexer, ")");
    } else if (!lexer_accept(lexer, "none")) {
        parse_number(p, item);
    }
    return item;
}

static Arg *parse_arg(Parser *p) {
    Arg *arg = MESSAGE(p->arena, arg);
    arg->is_list = lexer_accept(p->lexer, "[");
    while (arg->is_list ? list_goes_on(p, arg->n_items, "]") : !arg->n_items)
        ADD(p->arena, arg, items, parse_item(p));
    return arg;
}

/* Statements */

static void parse_flag(Parser *p, const char *given) {
#define X(verb, name, field) {verb, name, &p->graph->field},
    const struct {
        const char *verb, *name;
        protobuf_c_boolean *field;
    } flags[] = {GRAPH_FLAGS(X)};
#undef X
    Text known = text_new(p->arena);
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        if (strcmp(flags[i].verb, given) != 0)
            continue;
        if (lexer_accept(p->lexer, flags[i].name)) {
            *flags[i].field = true;
            return;
        }
        text_add(&known, "%s'%s'", known.length ? " or " : "", flags[i].name);
    }
    lexer_fail_expecting(p->lexer, known.data);
}

static void parse_allow(Parser *p) {
    parse_flag(p, "allow");
}

static void parse_require(Parser *p) {
    parse_flag(p, "require");
}

static void parse_default(Parser *p) {
    if (!dtype_is_float(seen_dtype(p)))
        lexer_fail_expecting(p->lexer, "a float dtype");
    p->graph->default_float = (Gcd__DType)dtype_named(lexer_take(p->lexer).text);
}

static void parse_save(Parser *p) {
    int64_t percent = parse_digits(p, false);
    if (percent > 100)
        lexer_fail(p->lexer, "forward cannot save more than 100 percent");
    lexer_expect(p->lexer, "percent");
    p->graph->thrift = (uint32_t)(100 - percent);
}

static void parse_symbol(Parser *p) {
    static const char *const reserved[] = {"none", "true", "false", "inf",
                                           "nan",  "min",  "max",   "real"};
    bool taken = seen_dtype(p);
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        taken |= lexer_sees(p->lexer, reserved[i]);
    if (taken)
        lexer_fail(p->lexer, "a symbol cannot be called %s", p->lexer->token.text);
    const char *name = lexer_expect_kind(p->lexer, TOKEN_NAME, "the symbol's name").text;
    define(p, name, make(p, GCD__SIZE_EXPR__OP__SYMBOL, (int64_t)p->graph->n_symbols, 0));
    Symbol *symbol = MESSAGE(p->arena, symbol);
    symbol->min = lexer_accept(p->lexer, "from") ? parse_integer(p) : 1;
    symbol->max = lexer_accept(p->lexer, "to") ? parse_integer(p) : INT64_MAX;
    if (symbol->min > symbol->max)
        lexer_fail(p->lexer, "the range of %.40s is empty", name);
    ADD(p->arena, p->graph, symbols, symbol);
}

static void parse_input(Parser *p, size_t names) {
    if (names != 1)
        lexer_fail(p->lexer, "an input defines one value, as in '%%x = input f32[8]'");
    if (p->graph->n_calls)
        lexer_fail(p->lexer, "inputs come before the first op");
    Input *input = MESSAGE(p->arena, input);
    const Token *token = &p->lexer->token;
    if (token->kind == TOKEN_NAME && !*name_slot(p, token->text)) {
        input->kind_case = GCD__INPUT__KIND_TENSOR;
        input->tensor = parse_type(p);
    } else {
        input->kind_case = GCD__INPUT__KIND_SCALAR;
        input->scalar = parse_size(p);
    }
    if (lexer_accept(p->lexer, "requires_grad"))
        input->role = GCD__INPUT__ROLE__REQUIRES_GRAD;
    else if (lexer_accept(p->lexer, "seed"))
        input->role = GCD__INPUT__ROLE__SEED;
    ADD(p->arena, p->graph, inputs, input);
}

static void parse_call(Parser *p, size_t names) {
    Call *call = MESSAGE(p->arena, call);
    PUSH(p->arena, p->lines, p->lexer->token.line);
    call->results = (uint32_t)names;
    call->no_grad = lexer_accept(p->lexer, "no_grad");
    if (lexer_accept(p->lexer, "recompute")) {
        int64_t region = parse_digits(p, false);
        if (region < 1 || region > MAX_CALLS)
            lexer_fail(p->lexer, "regions are numbered from 1 to %d", MAX_CALLS);
        call->region = (uint32_t)region;
        call->kept = lexer_accept(p->lexer, "keep");
    }
    call->opaque = lexer_accept(p->lexer, "opaque");
    call->op = lexer_expect_kind(p->lexer, TOKEN_NAME, "an op such as aten.relu").text;
    char *overload = strrchr(call->op, '.');
    if (overload && !strcmp(overload, ".default"))
        *overload = '\0';
    lexer_expect(p->lexer, "(");
    while (list_goes_on(p, call->n_args, ")"))
        ADD(p->arena, call, args, parse_arg(p));
    for (const char *lead = "writes"; lexer_accept(p->lexer, lead); lead = ",")
        ADD(p->arena, call, writes, parse_value(p));
    for (const char *lead = ":"; lexer_accept(p->lexer, lead); lead = ",")
        ADD(p->arena, call, types, parse_type(p));
    ADD(p->arena, p->graph, calls, call);
}

static void parse_definition(Parser *p) {
    LIST(const char *) names = {0};
    if (p->lexer->token.kind == TOKEN_VALUE) {
        do
            PUSH(p->arena, names, lexer_expect_kind(p->lexer, TOKEN_VALUE, "a value").text);
        while (lexer_accept(p->lexer, ","));
        lexer_expect(p->lexer, "=");
    }
    if (lexer_accept(p->lexer, "input"))
        parse_input(p, names.count);
    else
        parse_call(p, names.count);
    EACH (name, names)
        define(p, name, p->values++);
}

static bool at_line_end(const Parser *p) {
    return p->lexer->token.kind == TOKEN_NEWLINE || p->lexer->token.kind == TOKEN_END;
}

static void parse_output(Parser *p) {
    p->has_output = true;
    if (at_line_end(p))
        return;
    do
        ADD(p->arena, p->graph, outputs, parse_item(p));
    while (lexer_accept(p->lexer, ","));
}

ParsedGraph graph_parse(Arena *arena, const char *text, size_t length) {
    Lexer lexer = lexer_new(arena, text, length);
    Parser p = {.arena = arena, .lexer = &lexer, .graph = MESSAGE(arena, graph)};
    while (lexer.token.kind != TOKEN_END) {
        if (lexer_accept(&lexer, "allow"))
            parse_allow(&p);
        else if (lexer_accept(&lexer, "require"))
            parse_require(&p);
        else if (lexer_accept(&lexer, "default"))
            parse_default(&p);
        else if (lexer_accept(&lexer, "save"))
            parse_save(&p);
        else if (lexer_accept(&lexer, "symbol"))
            parse_symbol(&p);
        else if (lexer_accept(&lexer, "output"))
            parse_output(&p);
        else if (!at_line_end(&p))
            parse_definition(&p);
        if (!at_line_end(&p))
            lexer_fail_expecting(&lexer, "the end of the line");
        lexer_take(&lexer);
    }
    if (!p.has_output)
        lexer_fail(&lexer, "the graph has no 'output' line");
    return (ParsedGraph){p.graph, p.lines.at};
}
