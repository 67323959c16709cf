/* The part of the row schedule that also sums columns, over each *band* of neighbouring rows. A
 * block then takes a whole band. A norm's backward needs both kinds of sum, and so reads its inputs
 * once. */
#pragma once

#include "daemon/compiler/schedule/schedule.h"

/* The rows in each band, if the sums of columns of this many rows can be had so; else 0. */
int64_t band_choose(const Target *target, const Expr *rows, const Expr *length);
/* Adopts a node that sums [bands, band, length], as that lies in memory, over the middle. */
bool band_adopt(Body *body, Node *node);
/* The rows in each of the body's bands; 0 if it has adopted no sum. */
int64_t band_rows(const Body *body);
/* Returns the number of blocks. */
const Expr *band_emit(Emitter *e);
