/* Matrix products as kernels of our own, on Hopper. kernels/gemm.cuh has the main loop.
 *
 * Alone, such a kernel only ties with cuBLASLt. It pays where it spares a trip through memory: by
 * adding up several *terms*, each of which is a product, or by taking in the pointwise group that
 * reads its result, its *epilogue*. */
#pragma once

#include "daemon/compiler/fuse/fusion.h"

enum { GEMM_ROWS = 128, GEMM_DEPTH = 64, GEMM_LANES = 8, GEMM_MOST_TERMS = MAX_TENSOR_MAPS / 2 };

/* A GROUPED's `position`, as in kernels/gemm.cuh. Its last operand has the end of each group.
 *
 *   GEMM_ROW_GROUPS    [1, m, k] x [groups, k, n] gives [1, m, n]
 *   GEMM_SUM_GROUPS    [1, m, k] x [1, k, n] gives [groups, m, n] */
typedef enum { GEMM_NO_GROUPS, GEMM_ROW_GROUPS, GEMM_SUM_GROUPS } Grouping;

static inline Grouping gemm_grouping(const Node *product) {
    return (Grouping)product->with.position;
}

static inline bool gemm_is_product(const Node *node) {
    return node->op == OP_MATMUL || node->op == OP_GROUPED;
}

/* Whether cuBLASLt cannot compute the product. */
static inline bool gemm_needs_kernel(const Node *product) {
    return product->op == OP_GROUPED || product->count > 3;
}

static inline int gemm_count_terms(const Node *matmul) {
    return matmul->count / 2;
}

/* NULL if it has none. */
static inline Node *gemm_bias_of(const Node *matmul) {
    return matmul->op == OP_MATMUL && matmul->count % 2 ? matmul->operands[matmul->count - 1]
                                                        : NULL;
}

/* operands.c */

bool gemm_is_available(const Ir *ir, DType dtype);
/* Whether the kernel can compute a MATMUL, once its operands lie right. */
bool gemm_suits(const Ir *ir, const Node *node);
bool gemm_can_read(const Ir *ir, const Node *product);
/* Whether the operand's elements are to be neighbours down its columns, and not along its rows. */
bool gemm_is_transposed(const Node *product, int operand);
/* Copies those that the kernel could not read, where a product needs it. */
void gemm_place_operands(Ir *ir);

/* cost.c */

typedef struct GemmTiling {
    int columns, stages;
    int finishers;                       /* warps that run the epilogue */
    double slowdown, slowdown_in_groups; /* of the main loop */
} GemmTiling;

enum { GEMM_TILINGS = 4 };
extern const GemmTiling gemm_tilings[GEMM_TILINGS];

typedef struct {
    double weight, bytes; /* for each of the product's elements */
    int parts;            /* as in GemmShare */
} EpilogueCost;

static const EpilogueCost ONLY_STORING = {0, 2, 1};

int gemm_shared_bytes(const GemmTiling *tiling);
bool gemm_tiling_fits(const GemmTiling *tiling, EpilogueCost cost);
/* For symbolic sizes and for groups it is a guess. */
int64_t gemm_count_tiles(const Node *matmul, const GemmTiling *tiling);
const GemmTiling *gemm_best_tiling(const Target *target, const Node *matmul, EpilogueCost cost);
/* That is, cuBLASLt with a kernel after it. */
bool gemm_beats_library(const Target *target, const Node *matmul, EpilogueCost cost);

/* Of a product that needs the kernel in any case. */
bool gemm_gains_by_epilogue(const Target *target, const Node *product, EpilogueCost cost);

/* terms.c */

/* Moves a constant factor from a product's result to an operand that is much smaller. */
void scale_products(Ir *ir);
void sum_products(Ir *ir);

/* shares.c */

/* An epilogue's row is as long as the product's, or half or twice as long. The longer of the two
 * then has two *parts*, as a gate and what it gates are, or their gradients. */
typedef struct {
    struct Body *body;       /* NULL if a thread would need another's results */
    int parts;               /* of the product's row */
    int64_t width;           /* of a part */
    const Expr *row, *x, *l; /* the body's variables: a row, a pack in a part, and a lane */
} GemmShare;

GemmShare gemm_share(const Group *epilogue, const Node *product);

/* epilogues.c */

/* How one product may be run. */
typedef struct {
    Group *group;    /* that it has to itself */
    Group *epilogue; /* NULL if no group could be one */
    bool is_kept;    /* something besides that group needs its result */
    EpilogueCost cost;
} GemmSite;

typedef LIST(GemmSite *) GemmSites;

/* Follows join_products(). */
GemmSites gemm_find_sites(const Fusion *f);
/* The kernel's group, which is not yet part of the fusion. */
Group *gemm_make_group(const Fusion *f, const GemmSite *site, const GemmTiling *tiling);
/* Puts it in the place of the site's groups. fusion_drop_merged() must follow. */
void gemm_adopt(Fusion *f, const GemmSite *site, Group *group);
