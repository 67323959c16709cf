/* Attention that stores no scores. kernels/flash.cuh has its main loops.
 *
 * What becomes of each score before the softmax is a *formula*: pointwise nodes [batch, heads,
 * queries, keys] that depend on a SCORE. They are virtual, so only a FLASH's kernel computes them.
 * The scores are cut into *squares*, and a small tensor has the *kind* of each. */
#pragma once

#include "daemon/compiler/ir/ir.h"

enum { FLASH_SPAN = 128 };                     /* a square's side */
enum { KIND_HIDDEN, KIND_PARTIAL, KIND_SEEN }; /* as in kernels/stream.cuh */

/* Masks are often finite: PyTorch gives cuDNN -65504 for false. Such a key has no weight, unless
 * its query has no key with over half that bias. */
#define FLASH_FAINT (-60000.0)

/* A FLASH's `position`, with its results. Its `constant` is the scale. */
typedef enum {
    FLASH_FORWARD,    /* the output, and the two statistics of kernels/flash.cuh */
    FLASH_BY_QUERIES, /* the query's gradient */
    FLASH_BY_LEARNED, /* that of a tensor which the formulas read; it lies in FLASH_SUMS */
    FLASH_BY_KEYS,    /* the key's and the value's */
    FLASH_BY_VALUES,  /* the same, for a head whose two gradients need a kernel each */
} FlashRole;

/* Added to forward's position. */
enum {
    FLASH_UNSAFE = 8,  /* a query that sees nothing gets NaN, and not 0 */
    FLASH_LISTED = 16, /* the kinds overrule FLASH_PARTIAL, and do not merely sum it up */
};

static inline FlashRole flash_role(const Node *node) {
    return (FlashRole)(node->with.position % FLASH_UNSAFE);
}

/* Its operands. Forward's end with the formulas. */
enum {
    FLASH_COUNTER, /* a 0, which the kernel counts its work with */
    FLASH_QUERY,
    FLASH_KEY,
    FLASH_VALUE,
    FLASH_KINDS,
    FLASH_SEEN,    /* the formula in a square of KIND_SEEN */
    FLASH_PARTIAL, /* and in one of KIND_PARTIAL */
    FLASH_KEEP,    /* what dropout multiplies each weight by */
    FLASH_SEEN_SLOPE,
    FLASH_PARTIAL_SLOPE,
    FLASH_GRADIENT,
    FLASH_TOP,
    FLASH_LOG_TOTAL,
    FLASH_SHIFT,
    FLASH_SUMS,  /* zeros. Only FLASH_BY_LEARNED has these two, and its slopes are by what it reads
                  */
    FLASH_PLACE, /* of each score's element among them */
    FLASH_OPERANDS
};

/* NULL for any other node. */
static inline Node *flash_sums_of(const Node *node) {
    return node->op == OP_FLASH && node->count > FLASH_SUMS ? node->operands[FLASH_SUMS] : NULL;
}

static inline bool flash_computes(int operand) {
    return (operand >= FLASH_KINDS && operand <= FLASH_PARTIAL_SLOPE) || operand == FLASH_PLACE;
}

typedef struct {
    Node *query, *key, *value; /* [batch, heads, length, size]; the last two may have fewer heads */
    double scale;
    Node *seen, *partial, *kinds;
    Node *keep; /* NULL without dropout */
    int flags;
    bool may_learn; /* whether `seen` may read what needs a gradient */
    Nodes
        learned; /* for each such read: the tensor, each score's element, and its row-major place */
} Flash;

typedef struct {
    Node *output;
    Node *log_sum, *top; /* [batch, heads, queries]: of the exponentials, and of the scores */
} Attended;

/* build.c */

/* Whether its three tensors suit the kernels, and the client can launch those. */
bool flash_suits(const Ir *ir, const Flash *flash);
/* [batch, heads, queries, keys] */
Dims flash_score_sizes(const Flash *flash);
/* The scaled product of a query and a key. */
Node *flash_score(Ir *ir, const Flash *flash);
/* Sets `keep`. `seed` is the graph's. */
void flash_add_dropout(Ir *ir, Flash *flash, Node *seed, double probability);
/* `order` is that of the output in memory. */
Attended flash_attend(Ir *ir, Flash flash, Order order);
/* Gives each FLASH its counter, and copies the operands that its kernel could not read in place. */
void flash_place_operands(Ir *ir);

/* scores.c */

/* Whether each of its elements follows from the same one of each operand, in row-major order. */
bool flash_is_elementwise(const Node *node);
/* The first of x's ancestors, through pointwise nodes, that is accepted; or NULL. */
Node *flash_find_product(Node *x, bool (*accepts)(const Node *node));
/* Makes `seen` of x, in which `product` is the unscaled score, and sets the scale. False unless x
 * depends on it pointwise, and may learn all else in it that needs a gradient. */
bool flash_adopt_formula(Ir *ir, Flash *flash, Node *x, const Node *product);
/* What a FLASH adds to each score, or NULL if it does more. */
Node *flash_bias_of(Ir *ir, const Node *flash);

/* heads.c */

/* If both repeat each head as often, as models do for grouped queries, drops the copies. */
bool flash_distinct_heads(Ir *ir, Node **key, Node **value);

/* learned.c */

/* Restates x, which has the scores' sizes, and adds to `learned`. */
Node *flash_lift_learned(Ir *ir, Flash *flash, Node *x, const bool *is_active);

/* kinds.c: each sets the kinds, and `partial` from `seen`. */

void flash_see_all(Ir *ir, Flash *flash);
/* As scaled_dot_product_attention does; this sets `seen` too. The bias may be NULL. */
void flash_mask_plainly(Ir *ir, Flash *flash, Node *bias, bool is_causal);
/* Where `seen` ends with a bias or a mask, takes that as the part which hides keys. */
void flash_split_off_mask(Ir *ir, Flash *flash);

/* The kinds of blocks of any size: [batch, heads, blocks of queries, blocks of keys]. The first two
 * sizes are repeated as needed. */
typedef struct {
    Node *kinds;
    int64_t queries, keys; /* of one block */
} Blocks;

/* Which scores are seen. `mask` has the say in a block of KIND_PARTIAL. */
Node *flash_seen_by_blocks(Ir *ir, Dims sizes, Blocks blocks, Node *mask);
void flash_mask_by_blocks(Ir *ir, Flash *flash, Blocks blocks, Node *mask);
/* The kind of each score's square. */
Node *flash_kind_of_scores(Ir *ir, Dims sizes, Node *kinds);

/* tiling.c */

enum { FLASH_GROUP_ROWS = 64 };

/* How a kernel divides its work; see kernels/stream.cuh. It has no stages if nothing fits. */
typedef struct {
    int groups, columns, stages, shared_bytes;
} Tiling;

typedef struct {
    FlashRole role;
    const Node *key, *value;
    bool on_hopper;
    bool is_heavy; /* the formulas are, so a step is to have few copies of them */
    bool is_plain; /* they only hide scores, and so need few registers */
} TilingNeeds;

Tiling flash_tiling(const Target *target, TilingNeeds needs);
