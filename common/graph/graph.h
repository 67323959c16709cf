/* Graphs: the text form (docs/formats.md) and the rules that make one well-formed.
 * Every function here fails the arena on a mistake. */
#pragma once

#include <string.h>

#include "common/size.h"

enum { MAX_CALLS = 1 << 20, MAX_SYMBOLS = 256, MAX_EXPR_TERMS = 512, MAX_WORD = 256 };

/* The opaque op that launches a Triton kernel. It queues its work on the current stream, and does
 * the same whenever its operands' addresses and the graph's symbols are the same. */
#define GCD_TRITON "gcd.triton"

static inline bool op_is_triton(const char *op) {
    return !strcmp(op, GCD_TRITON);
}

/* X(verb, name, field): the lines "allow tf32" and so on. */
#define GRAPH_FLAGS(X)                                                                             \
    X("allow", "tf32", tf32)                                                                       \
    X("allow", "reduced_precision_sums", reduced_precision_sums)                                   \
    X("allow", "reduced_precision_f16_sums", reduced_precision_f16_sums)                           \
    X("allow", "reduced_precision_bf16_sums", reduced_precision_bf16_sums)                         \
    X("allow", "f16_accumulation", f16_accumulation)                                               \
    X("allow", "tuning", tuning)                                                                   \
    X("allow", "cudnn", cudnn)                                                                     \
    X("require", "no_f16_split_k", no_f16_split_k)                                                 \
    X("require", "no_bf16_split_k", no_bf16_split_k)                                               \
    X("require", "saturating_e4m3", saturating_e4m3)                                               \
    X("require", "library_attention", library_attention)                                           \
    X("require", "determinism", deterministic)

typedef struct {
    Graph *graph;
    int *lines; /* of each call */
} ParsedGraph;

/* Errors start with "line N". */
ParsedGraph graph_parse(Arena *arena, const char *text, size_t length);
/* Checks what the compiler and the printer rely on: references, counts, ranges and limits. Whether
 * an op accepts its arguments is the compiler's business. */
void graph_validate(Arena *arena, const Graph *graph);
/* The canonical text of a valid graph: two graphs print the same only if they mean the same. */
void graph_print(Text *text, const Graph *graph);

/* Words (op names and string arguments) hold only letters, digits and "_.:-". */
bool graph_is_word(const char *string);
