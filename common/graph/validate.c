/* A graph from the socket is not trusted until it has passed through here. */
#include <inttypes.h>
#include <string.h>

#include "common/dtype.h"
#include "common/graph/graph.h"

typedef struct {
    Arena *arena;
    const Graph *graph;
    size_t values;     /* defined so far */
    const char *place; /* "input", "node", ... */
    size_t position;
} Validator;

#define REQUIRE(v, condition, ...) ((condition) ? (void)0 : reject(v, __VA_ARGS__))

PRINTF_LIKE(2, 3) static noreturn void reject(const Validator *v, const char *format, ...) {
    Error error;
    va_list args;
    va_start(args, format);
    error_set_list(&error, ERROR_INVALID, format, args);
    va_end(args);
    error_wrap(&error, "%s %zu", v->place, v->position);
    if (!strcmp(v->place, "node"))
        error.call = (int)v->position;
    arena_raise(v->arena, &error);
}

bool graph_is_word(const char *string) {
    size_t length =
        strspn(string, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.:-");
    return !string[length] && length <= MAX_WORD;
}

static void check_size(const Validator *v, Size size) {
    REQUIRE(v, size_is_constant(size) || size_entry(size) < v->graph->n_exprs,
            "size expression %zu does not exist", size_entry(size));
}

static void check_exprs(Validator *v) {
    const Graph *graph = v->graph;
    int *terms = NEW_ARRAY(v->arena, int, graph->n_exprs);
    v->place = "size expression";
    for (size_t i = 0; i < graph->n_exprs; i++) {
        const SizeExpr *e = graph->exprs[i];
        v->position = i;
        terms[i] = 1;
        REQUIRE(v, (unsigned)e->op <= GCD__SIZE_EXPR__OP__MAX, "unknown operator %d", e->op);
        if (e->op == GCD__SIZE_EXPR__OP__SYMBOL)
            REQUIRE(v, (uint64_t)e->a < graph->n_symbols, "symbol %" PRId64 " does not exist",
                    e->a);
        if (e->op <= GCD__SIZE_EXPR__OP__SYMBOL)
            continue;
        for (int side = 0; side < 2; side++) {
            Size operand = side ? e->b : e->a;
            REQUIRE(v, size_is_constant(operand) || size_entry(operand) < i,
                    "it refers to itself or to a later expression");
            terms[i] += size_is_constant(operand) ? 1 : terms[size_entry(operand)];
        }
        REQUIRE(v, terms[i] <= MAX_EXPR_TERMS, "it has over %d terms", MAX_EXPR_TERMS);
    }
}

static void check_value(const Validator *v, uint32_t value) {
    REQUIRE(v, value < v->values, "value %%%u is not defined before its use", value);
    REQUIRE(v,
            value >= v->graph->n_inputs ||
                v->graph->inputs[value]->kind_case == GCD__INPUT__KIND_TENSOR,
            "value %%%u is not a tensor", value);
}

static void check_type(const Validator *v, const Type *type) {
    REQUIRE(v, dtype_is_valid(type->dtype), "unknown dtype %d", type->dtype);
    REQUIRE(v, type->n_sizes <= MAX_RANK, "rank %zu passes the limit of %d", type->n_sizes,
            MAX_RANK);
    REQUIRE(v, !type->n_strides || type->n_strides == type->n_sizes, "%zu sizes with %zu strides",
            type->n_sizes, type->n_strides);
    for (size_t d = 0; d < type->n_sizes; d++)
        check_size(v, type->sizes[d]);
    for (size_t d = 0; d < type->n_strides; d++)
        check_size(v, type->strides[d]);
    check_size(v, type->offset);
    if (type->storage_case)
        check_value(v, type->shares);
    else
        REQUIRE(v, !type->offset, "only a view can have an offset");
}

static void check_input(const Validator *v, const Input *input) {
    REQUIRE(v, input->kind_case, "it is neither a tensor nor a scalar");
    const Type *type = input->kind_case == GCD__INPUT__KIND_TENSOR ? input->tensor : NULL;
    if (type)
        check_type(v, type);
    else
        check_size(v, input->scalar);
    if (input->role == GCD__INPUT__ROLE__REQUIRES_GRAD)
        REQUIRE(v, type && dtype_is_float((DType)type->dtype),
                "only a float tensor can require a gradient");
    else if (input->role == GCD__INPUT__ROLE__SEED)
        REQUIRE(v, type && (DType)type->dtype == I64 && !type->n_sizes, "a seed must be an i64[]");
    else
        REQUIRE(v, !input->role, "unknown role %d", input->role);
}

static void check_item(const Validator *v, const Item *item) {
    if (item->kind_case == GCD__ITEM__KIND_VALUE)
        check_value(v, item->value);
    else if (item->kind_case == GCD__ITEM__KIND_SIZE)
        check_size(v, item->size);
    else if (item->kind_case == GCD__ITEM__KIND_REAL_BITS)
        check_size(v, item->real_bits);
    else if (item->kind_case == GCD__ITEM__KIND_DTYPE)
        REQUIRE(v, dtype_is_valid(item->dtype), "unknown dtype %d", item->dtype);
    else if (item->kind_case == GCD__ITEM__KIND_WORD)
        REQUIRE(v, graph_is_word(item->word),
                "a string may hold up to %d letters, digits and \"_.:-\"", MAX_WORD);
}

static void check_call(Validator *v, const Call *call) {
    REQUIRE(v, call->op[0] && graph_is_word(call->op), "the op's name is empty or not a word");
    for (size_t a = 0; a < call->n_args; a++) {
        const Arg *arg = call->args[a];
        REQUIRE(v, arg->is_list || arg->n_items == 1, "argument %zu is no list and has %zu items",
                a, arg->n_items);
        for (size_t i = 0; i < arg->n_items; i++)
            check_item(v, arg->items[i]);
    }
    REQUIRE(v, !call->n_types || call->n_types == call->results, "%u results with %zu types",
            call->results, call->n_types);
    for (size_t i = 0; i < call->n_types; i++)
        check_type(v, call->types[i]);
    for (size_t i = 0; i < call->n_writes; i++)
        check_value(v, call->writes[i]);
    v->values += call->results;
    REQUIRE(v, v->values <= (size_t)4 * MAX_CALLS, "the graph has over %d values", 4 * MAX_CALLS);
}

void graph_validate(Arena *arena, const Graph *graph) {
    if (graph->n_calls > MAX_CALLS || graph->n_symbols > MAX_SYMBOLS)
        arena_fail(arena, ERROR_INVALID, "%zu nodes and %zu symbols: the limits are %d and %d",
                   graph->n_calls, graph->n_symbols, MAX_CALLS, MAX_SYMBOLS);
    DType usual = graph->default_float ? (DType)graph->default_float : F32;
    if (!dtype_is_valid(usual) || !dtype_is_float(usual) || dtype_is_float8(usual))
        arena_fail(arena, ERROR_INVALID, "the default dtype is not a float of 16 bits or more");
    if (graph->thrift > 100)
        arena_fail(arena, ERROR_INVALID, "forward cannot save less than nothing");
    Validator v = {.arena = arena, .graph = graph, .place = "symbol"};
    for (v.position = 0; v.position < graph->n_symbols; v.position++) {
        const Symbol *symbol = graph->symbols[v.position];
        REQUIRE(&v, symbol->min <= symbol->max, "its range is empty");
    }
    check_exprs(&v);

    v.place = "input";
    for (v.position = 0; v.position < graph->n_inputs; v.position++)
        check_input(&v, graph->inputs[v.position]);
    v.values = graph->n_inputs;

    v.place = "node";
    for (v.position = 0; v.position < graph->n_calls; v.position++)
        check_call(&v, graph->calls[v.position]);

    v.place = "output";
    for (v.position = 0; v.position < graph->n_outputs; v.position++) {
        const Item *item = graph->outputs[v.position];
        REQUIRE(&v,
                item->kind_case == GCD__ITEM__KIND_VALUE ||
                    item->kind_case == GCD__ITEM__KIND_SIZE ||
                    item->kind_case == GCD__ITEM__KIND_INTEGER,
                "it is neither a tensor nor a size");
        check_item(&v, item);
    }
}
