/* A model of a product's time, fitted to an H200. Times are in picoseconds, and rates are those of
 * the whole card. */
#include <math.h>

#include "daemon/compiler/gemm/gemm.h"

/* A block of sixteen warps lacks the registers for the widest instruction. */
const GemmTiling gemm_tilings[] = {
    {256, 3, 3, 1.0, 1.0},
    {256, 3, 7, 1.04, 1.04},
    {192, 4, 7, 1.02, 1.05},
    {128, 6, 7, 1.12, 1.12},
};

static const double PER_MULTIPLY_ADD = 0.003, PER_BYTE = 0.27, PER_LAUNCH = 2e6;
/* Of an epilogue, if one warp of each processor ran it. */
static const double PER_WEIGHT_IN_A_WARP = 0.35, PER_BYTE_IN_A_WARP = 1.0;
/* The part of an epilogue's time by which it holds up the main loop. */
static const double HINDRANCE = 0.2;

enum { PANEL_COLUMNS = 64 };
enum { SPARE_BYTES = 2048 }; /* for aligning, and for the barriers */

int gemm_shared_bytes(const GemmTiling *t) {
    return SPARE_BYTES +
           2 * (t->stages * (GEMM_ROWS + t->columns) * GEMM_DEPTH + GEMM_ROWS * t->columns);
}

/* Each part takes whole panels. */
bool gemm_tiling_fits(const GemmTiling *tiling, EpilogueCost cost) {
    return tiling->columns % (cost.parts * PANEL_COLUMNS) == 0;
}

static int64_t count_pieces(const Expr *size, int each) {
    return (expr_hint(size) + each - 1) / each;
}

int64_t gemm_count_tiles(const Node *matmul, const GemmTiling *tiling) {
    return matmul->sizes.at[0]->min * count_pieces(matmul->sizes.at[1], GEMM_ROWS) *
           count_pieces(matmul->sizes.at[2], tiling->columns);
}

static double time_to_multiply(const Node *matmul) {
    int64_t steps = 0;
    for (int i = 0; i + 1 < matmul->count; i += 2)
        steps += count_pieces(matmul->operands[i]->sizes.at[2], GEMM_DEPTH);
    return PER_MULTIPLY_ADD * GEMM_DEPTH * (double)steps / (double)matmul->sizes.at[0]->min;
}

static double count_elements(const Node *matmul) {
    double count = 1;
    for (int d = 0; d < 3; d++)
        count *= (double)expr_hint(matmul->sizes.at[d]);
    return count;
}

/* Each further term is written and read again. */
static double time_apart(const Node *matmul, EpilogueCost cost) {
    int further = gemm_count_terms(matmul) - 1;
    double elements = count_elements(matmul);
    return elements * (time_to_multiply(matmul) + PER_BYTE * (cost.bytes + 4 * further)) +
           PER_LAUNCH * (1 + further);
}

/* Nothing runs beside the last tiles' epilogue. */
static double time_fused(const Target *target, const Node *matmul, EpilogueCost cost,
                         const GemmTiling *t) {
    double wave = (double)target->processors * GEMM_ROWS * t->columns;
    double waves = ceil((double)gemm_count_tiles(matmul, t) / target->processors);
    double finish =
        (PER_WEIGHT_IN_A_WARP * cost.weight + PER_BYTE_IN_A_WARP * cost.bytes) / t->finishers;
    double slowdown = matmul->op == OP_GROUPED ? t->slowdown_in_groups : t->slowdown;
    double each = fmax(time_to_multiply(matmul) * slowdown + HINDRANCE * finish, finish);
    return wave * (waves * each + finish);
}

const GemmTiling *gemm_best_tiling(const Target *target, const Node *matmul, EpilogueCost cost) {
    const GemmTiling *best = gemm_tilings;
    for (const GemmTiling *t = best + 1; t < gemm_tilings + GEMM_TILINGS; t++)
        if (gemm_tiling_fits(t, cost) &&
            time_fused(target, matmul, cost, t) < time_fused(target, matmul, cost, best))
            best = t;
    return best;
}

static double least_time(const Target *target, const Node *matmul, EpilogueCost cost) {
    return time_fused(target, matmul, cost, gemm_best_tiling(target, matmul, cost));
}

bool gemm_beats_library(const Target *target, const Node *matmul, EpilogueCost cost) {
    return least_time(target, matmul, cost) < time_apart(matmul, cost);
}

bool gemm_gains_by_epilogue(const Target *target, const Node *product, EpilogueCost cost) {
    return least_time(target, product, cost) < least_time(target, product, ONLY_STORING) +
                                                   PER_LAUNCH +
                                                   PER_BYTE * cost.bytes * count_elements(product);
}
