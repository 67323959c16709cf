/* Sizes as graphs and plans hold them: a constant, or a reference into a table of expressions. */
#pragma once

#include "common/text.h"
#include "common/wire.h"

typedef int64_t Size;

enum { MAX_RANK = 12 };

static inline bool size_is_constant(Size size) {
    return size >= 0;
}

static inline size_t size_entry(Size size) {
    return (size_t)(-1 - size);
}

/* `values` holds each entry's value, from size_evaluate(). */
static inline int64_t size_value(Size size, const int64_t *values) {
    return size_is_constant(size) ? size : values[size_entry(size)];
}

/* Appends an entry to a table. */
Size size_append(Arena *arena, SizeExpr ***table, size_t *count, Gcd__SizeExpr__Op op, int64_t a,
                 int64_t b);
/* Division rounds down, and dividing by zero gives zero. Returns false on overflow. */
bool size_apply(Gcd__SizeExpr__Op op, int64_t a, int64_t b, int64_t *result);
bool size_evaluate(SizeExpr *const *table, size_t count, const int64_t *symbols, int64_t *values);

void size_print(Text *text, SizeExpr *const *table, Size size);
/* As in the text form, such as "f32[s0, 8]{1, s0}+4". */
void size_print_type(Text *text, SizeExpr *const *table, const Type *type);
