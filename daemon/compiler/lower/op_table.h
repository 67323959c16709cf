/* All that the compiler knows of an op by its name: its rule, and its flags. */
#pragma once

#include "daemon/compiler/lower/rule.h"

typedef struct {
    Arena *arena;
    Table rows;
    LIST(const char *) names;
} OpTable;

typedef struct {
    const Rule *rule; /* or NULL */
    unsigned flags;
} OpFacts;

OpTable op_table_new(Arena *arena);
/* `op` is a name such as "aten.add_.Tensor". */
OpFacts op_table_find(OpTable *table, const char *op);
/* The reply to the `ops` request; see docs/formats.md. */
void op_table_print(Text *text, bool with_flags);

/* Two ops that are not ATen's: see lower/backward.c. */
#define GCD_BACKWARD "gcd.backward"
#define GCD_ATTACH "gcd.attach"
