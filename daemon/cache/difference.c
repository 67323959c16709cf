#include "daemon/cache/difference.h"

#include <string.h>

#include "common/dtype.h"
#include "common/graph/graph.h"

enum { MOST_LINES = 10, MOST_COLUMNS = 160 };

typedef enum { SETTINGS, INPUTS, CALLS, PARTS } Part;

typedef struct {
    const char *start;
    int length;
} Line;

static Part part_of(Line line) {
    static const char *const settings[] = {"# ", "allow ", "require ", "default ", "symbol "};
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (!strncmp(line.start, settings[i], strlen(settings[i])))
            return SETTINGS;
    return memmem(line.start, (size_t)line.length, " = input ", 9) ? INPUTS : CALLS;
}

/* The next line if it belongs to that part, and else an empty one. */
static Line next_line(const char **at, Part part, bool with_types) {
    Line line = {*at, (int)strcspn(*at, "\n")};
    if (!**at || (part != CALLS && part_of(line) != part))
        return (Line){0};
    *at += line.length + (line.start[line.length] != '\0');
    const char *types = with_types ? NULL : memmem(line.start, (size_t)line.length, " : ", 3);
    return (Line){line.start, types ? (int)(types - line.start) : line.length};
}

static bool is_same(Line a, Line b) {
    return a.start && b.start && a.length == b.length &&
           !memcmp(a.start, b.start, (size_t)a.length);
}

static bool has_setting(const char *request, Line setting) {
    for (Line line; (line = next_line(&request, SETTINGS, true)).start;)
        if (is_same(line, setting))
            return true;
    return false;
}

/* A setting that the `other` request has too is passed over, wherever it stands there. */
static Line next_to_compare(const char **at, const char *other, Part part, bool with_types) {
    Line line = next_line(at, part, with_types);
    while (part == SETTINGS && line.start && has_setting(other, line))
        line = next_line(at, part, with_types);
    return line;
}

typedef struct {
    Text *text;
    const Graph *now, *before;
} Report;

static const char *quote(Arena *arena, Line line) {
    int length = line.length < MOST_COLUMNS ? line.length : MOST_COLUMNS;
    return line.start ? arena_format(arena, "%.*s", length, line.start) : "absent";
}

static const char *size_text(Arena *arena, const Graph *graph, Size size) {
    Text text = text_new(arena);
    size_print(&text, graph->exprs, size);
    return text.data;
}

/* The first that differs. False if none does. */
static bool print_size(const Report *r, const Type *now, const Type *before) {
    for (size_t d = 0; d < now->n_sizes; d++) {
        const char *a = size_text(r->text->arena, r->now, now->sizes[d]),
                   *b = size_text(r->text->arena, r->before, before->sizes[d]);
        if (!strcmp(a, b))
            continue;
        text_add(r->text, "size %s, was %s", a, b);
        if (now->n_sizes > 1)
            text_add(r->text, ", in dimension %zu", d);
        return true;
    }
    return false;
}

static const char *strides_text(Arena *arena, const Graph *graph, const Type *type) {
    Text text = text_new(arena);
    for (size_t d = 0; d < type->n_strides; d++)
        text_add(&text, "%s%s", d ? ", " : "strides {", size_text(arena, graph, type->strides[d]));
    text_put(&text, type->n_strides ? "}" : "contiguous");
    return text.data;
}

static bool print_strides(const Report *r, const Type *now, const Type *before) {
    const char *a = strides_text(r->text->arena, r->now, now),
               *b = strides_text(r->text->arena, r->before, before);
    if (strcmp(a, b) != 0)
        text_add(r->text, "%s, was %s", a, b);
    return strcmp(a, b) != 0;
}

static bool print_input(const Report *r, size_t position) {
    if (position >= r->now->n_inputs || position >= r->before->n_inputs)
        return false;
    const Input *now = r->now->inputs[position], *before = r->before->inputs[position];
    if (now->kind_case != GCD__INPUT__KIND_TENSOR || before->kind_case != GCD__INPUT__KIND_TENSOR)
        return false;
    const Type *a = now->tensor, *b = before->tensor;
    if (a->dtype != b->dtype) {
        text_add(r->text, "dtype %s, was %s", dtype_info((DType)a->dtype)->name,
                 dtype_info((DType)b->dtype)->name);
        return true;
    }
    return a->n_sizes == b->n_sizes && (print_size(r, a, b) || print_strides(r, a, b));
}

static void print(const Report *r, Part part, size_t position, Line now, Line before) {
    Arena *arena = r->text->arena;
    if (part == SETTINGS)
        text_put(r->text, "  setting: ");
    else
        text_add(r->text, "  %s %zu: ", part == INPUTS ? "input" : "call", position);
    if (part != INPUTS || !print_input(r, position))
        text_add(r->text, "%s, was %s", quote(arena, now), quote(arena, before));
    text_put(r->text, "\n");
}

/* `report`, unless NULL, gets the first few. */
static size_t compare(const Report *report, const char *now, const char *before, bool with_types) {
    size_t count = 0;
    const char *at_now = now, *at_before = before;
    for (Part part = SETTINGS; part < PARTS; part++) {
        for (size_t position = 0;; position++) {
            Line a = next_to_compare(&at_now, before, part, with_types),
                 b = next_to_compare(&at_before, now, part, with_types);
            if (!a.start && !b.start)
                break;
            if (!is_same(a, b) && ++count <= MOST_LINES && report)
                print(report, part, position, a, b);
        }
    }
    return count;
}

size_t difference_count(const char *now, const char *before) {
    size_t count = compare(NULL, now, before, false);
    return count ? count : strcmp(now, before) != 0;
}

typedef struct {
    Arena *arena;
    const char *request;
    const Graph *graph;
} Reading;

static void read_graph(void *context) {
    Reading *r = context;
    const Graph *graph = graph_parse(r->arena, r->request, strlen(r->request)).graph;
    graph_validate(r->arena, graph);
    r->graph = graph;
}

/* A later release's request may not parse, and is then compared as text alone. */
static const Graph *graph_of(Arena *arena, const char *request) {
    Reading reading = {arena, request, MESSAGE(arena, graph)};
    Error ignored;
    arena_try(arena, read_graph, &reading, &ignored);
    return reading.graph;
}

void difference_print(Text *text, const char *now, const char *before) {
    Report report = {text, graph_of(text->arena, now), graph_of(text->arena, before)};
    size_t count = compare(&report, now, before, !compare(NULL, now, before, false));
    if (count > MOST_LINES)
        text_add(text, "  and %zu more\n", count - MOST_LINES);
}
