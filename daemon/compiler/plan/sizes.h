/* A plan's table of size expressions, with each of them once. */
#pragma once

#include "common/size.h"
#include "daemon/compiler/ir/ir.h"

typedef struct {
    Arena *arena;
    Plan *plan;
    Table known;
} SizeTable;

Size size_of(SizeTable *t, const Expr *e);
/* NULL for a token, which has no dtype. */
Type *size_type_of(SizeTable *t, DType dtype, const Dims *sizes, const Dims *strides,
                   const Expr *offset);
