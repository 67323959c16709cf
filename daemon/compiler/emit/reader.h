/* Generated code for a main loop that is written by hand. It is straight-line code with no loop
 * over lanes, so any way of packing elements comes to plain loads and constant shifts.
 *
 * A reader first *fetches*: it starts its loads into a struct called `held`, as few and as wide as
 * can be. Its arithmetic may follow much later, in another scope. A fetch is *early* if it reads
 * only inputs, and so may come before the wait for earlier kernels. */
#pragma once

#include "daemon/compiler/emit/emitter.h"

typedef struct Reader Reader;

/* `count` runs of `lanes` elements of a node, which go along dimension `dim` from each of `starts`.
 */
typedef struct {
    Node *node;
    const Dims *starts;
    int count, dim, lanes;
    bool is_read_once; /* so the first-level cache need not keep it */
} Runs;

Reader *reader_of_runs(const Emitter *whole, Runs runs);
/* One element of each of these nodes, for a FLASH. */
Reader *reader_of_formulas(const Emitter *whole, Node **nodes, int count, const Dims *index,
                           bool is_rough);
/* It ends by storing the members that escape. */
Reader *reader_of_members(const Emitter *whole, Body *body);

int reader_count_bytes(const Reader *reader);
/* Of the work that it needs; see fuse/weight.h. */
int reader_weigh(const Reader *reader);
bool reader_is_early(const Reader *reader);
/* The declarations of the fields of `held`. */
const char *reader_fields(const Reader *reader);

/* What follows is in a new scope, which has nothing but `held`. */
void reader_forget_scalars(Reader *reader);
/* Each fetch is written once. */
void reader_emit_fetches(Reader *reader, bool only_early);
/* The stores, or the return of a float or of a Chunk of floats. */
void reader_emit_results(Reader *reader);
/* The statements of a function that does both. */
void reader_emit_function(Reader *reader);
