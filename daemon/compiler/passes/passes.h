/* Passes from program to program. compiler.c lists them in order. */
#pragma once

#include "daemon/compiler/ir/ir.h"

void fold(Program *p);
void split_reductions(Program *p);
/* Copies each operand of a matrix product that cuBLASLt could not read where it lies. */
void place_operands(Program *p);
void cse(Program *p);
void dead_code(Program *p);
/* Must come after the last cse(), which could merge the buffers of two outputs. */
void elide_copies(Program *p);
