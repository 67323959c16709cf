/* Passes from IR to IR. compiler.c lists them in order. */
#pragma once

#include "daemon/compiler/ir/ir.h"

void fold(Ir *ir);
void cse(Ir *ir);
void dead_code(Ir *ir);
void lean_attention(Ir *ir);
void flash_attention(Ir *ir);
void pad_products(Ir *ir);
void chunk_loss(Ir *ir);
/* Copies each operand of a matrix product that cuBLASLt could not read where it lies. */
void place_operands(Ir *ir);
void thin_products(Ir *ir);
void few_queries(Ir *ir);
void write_in_place(Ir *ir);
void make_writes(Ir *ir);
void lend_buffers(Ir *ir);
void split_reductions(Ir *ir);
/* Must come after the last cse(), which could merge the buffers of two outputs. */
void elide_copies(Ir *ir);

/* Whether the user has chosen among the library's kernels. */
bool attention_is_dictated(const Ir *ir);
/* The library's attention, if the node states that step's derivative; else NULL. */
const Node *attention_step_of(const Node *node);
/* What ir_pin() was given. */
Node *attention_unpinned(Ir *ir, Node *x);

/* A tensor whose rows to reduce are cut into pieces. */
typedef struct {
    Node *node;
    int dim; /* counts the pieces; the next runs along one */
    Dims result;
    Order back;
} Cut;

/* False if the rows are best left whole. The last piece is padded with `fill`; without one, the
 * rows are cut only if the pieces come out equal. */
bool cut_rows(Ir *ir, Node *x, Axes axes, const Number *fill, Cut *cut);
/* Gives a result over both of the cut's dimensions the sizes that one over whole rows would have.
 */
Node *cut_restore(Ir *ir, const Cut *cut, Node *result);
