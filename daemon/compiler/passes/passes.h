/* Passes from program to program. compiler.c lists them in order. */
#pragma once

#include "daemon/compiler/ir/ir.h"

void fold(Program *p);
void cse(Program *p);
void dead_code(Program *p);
void pad_products(Program *p);
/* Copies each operand of a matrix product that cuBLASLt could not read where it lies. */
void place_operands(Program *p);
void make_writes(Program *p);
void split_reductions(Program *p);
/* Must come after the last cse(), which could merge the buffers of two outputs. */
void elide_copies(Program *p);

/* A tensor whose rows to reduce are cut into pieces. */
typedef struct {
    Node *node;
    int dim; /* counts the pieces; the next runs along one */
    Dims result;
    Order back;
} Cut;

/* False if the rows are best left whole. The last piece is padded with `fill`; without one, the
 * rows are cut only if the pieces come out equal. */
bool cut_rows(Program *p, Node *x, Axes axes, const Number *fill, Cut *cut);
/* Gives a result over both of the cut's dimensions the sizes that one over whole rows would have.
 */
Node *cut_restore(Program *p, const Cut *cut, Node *result);
