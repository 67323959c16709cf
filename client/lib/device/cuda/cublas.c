/* cuBLASLt is column-major, so it is asked for the transpose: out' = b' x a'. Choosing an algorithm
 * costs more than launching it, so each choice is kept. */
#include "client/lib/device/cuda/cublas.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/device/cuda/libraries.h"
#include "common/table.h"

enum { MAX_WORKSPACE = 32 << 20, MAX_CHOICES = 4096, MOST_GUESSES = 8, F16_ONE = 0x3c00 };

// clang-format off
#define FUNCTIONS(X) \
    X(cublasLtCreate) X(cublasLtDestroy) X(cublasLtGetStatusName) X(cublasLtMatmul) \
    X(cublasLtMatmulDescInit_internal) X(cublasLtMatmulDescSetAttribute) \
    X(cublasLtMatrixLayoutInit_internal) X(cublasLtMatrixLayoutSetAttribute) \
    X(cublasLtMatmulPreferenceInit_internal) X(cublasLtMatmulPreferenceSetAttribute) \
    X(cublasLtMatmulAlgoGetHeuristic)
// clang-format on

/* A matrix as cuBLASLt sees it in memory. */
typedef struct {
    int64_t transposed, rows, columns, leading, batch_stride, alignment;
} Operand;

/* All that a choice depends on. It has no padding, so its bytes are its key. */
typedef struct {
    Operand operands[3]; /* b', a', out' */
    int64_t dtype, batch, bias_alignment, tf32, reduced_precision_sums, f16_accumulation,
        no_split_k, algorithm;
} Problem;

typedef struct {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t layouts[3];
    cublasLtMatmulHeuristicResult_t best;
} Choice;

struct Blas {
    pthread_mutex_t lock;
    cublasLtHandle_t handle;
    Arena arena;
    Table choices;
#define X(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    FUNCTIONS(X)
#undef X
};

Blas *blas_new(void) {
    Blas *blas = calloc(1, sizeof *blas);
    if (blas)
        pthread_mutex_init(&blas->lock, NULL);
    return blas;
}

void blas_free(Blas *blas) {
    if (blas->handle)
        blas->cublasLtDestroy(blas->handle);
    pthread_mutex_destroy(&blas->lock);
    arena_free(&blas->arena);
    free(blas);
}

static bool succeeds(const Blas *blas, cublasStatus_t status, const char *what, Error *error) {
    bool is_full = status == CUBLAS_STATUS_ALLOC_FAILED;
    return status == CUBLAS_STATUS_SUCCESS ||
           error_set(error, is_full ? ERROR_MEMORY : ERROR_DEVICE, "%scuBLASLt cannot %s: %s",
                     is_full ? GPU_IS_FULL " " : "", what, blas->cublasLtGetStatusName(status));
}

static void check(Blas *blas, cublasStatus_t status, const char *what) {
    Error error;
    if (!succeeds(blas, status, what, &error))
        arena_raise(&blas->arena, &error);
}

static void start(Blas *blas) {
    void *library =
        libraries_open("cublas", (const char *[]){"libcublasLt.so.13", "libcublasLt.so.12", NULL});
    bool complete = library;
#define X(name) complete = complete && (blas->name = dlsym(library, #name));
    FUNCTIONS(X)
#undef X
    if (!complete)
        arena_fail(&blas->arena, ERROR_DEVICE, "matrix products need cuBLASLt: %s", dlerror());
    check(blas, blas->cublasLtCreate(&blas->handle), "start");
}

static int64_t alignment_of(const void *data) {
    return (int64_t)1 << __builtin_ctzll((uintptr_t)data | ALIGNMENT);
}

static Operand describe(Matrix x, int64_t batch, int64_t rows, int64_t columns) {
    bool row_major =
        (columns == 1 || x.column_stride == 1) && (rows == 1 || x.row_stride >= columns);
    Operand operand = row_major
                          ? (Operand){false, columns, rows, rows == 1 ? columns : x.row_stride}
                          : (Operand){true, rows, columns, columns == 1 ? rows : x.column_stride};
    operand.batch_stride = batch > 1 ? x.batch_stride : 0;
    operand.alignment = alignment_of(x.data);
    return operand;
}

static Problem problem_of(const Product *p) {
    Matrix out = {p->out, p->m * p->n, p->n, 1};
    return (Problem){{describe(p->b, p->batch, p->k, p->n), describe(p->a, p->batch, p->m, p->k),
                      describe(out, p->batch, p->m, p->n)},
                     p->dtype,
                     p->batch,
                     p->bias ? alignment_of(p->bias) : 0,
                     p->tf32,
                     p->reduced_precision_sums,
                     p->f16_accumulation,
                     p->no_split_k,
                     p->algorithm % MOST_GUESSES};
}

#define SET(blas, kind, object, attribute, type, value)                                            \
    check(blas,                                                                                    \
          (blas)->cublasLt##kind##SetAttribute(object, attribute, &(type){value}, sizeof(type)),   \
          "take an attribute")

static void describe_operation(Blas *blas, const Problem *problem, Choice *choice) {
    DType dtype = (DType)problem->dtype;
    cudaDataType_t type = dtype == F16    ? CUDA_R_16F
                          : dtype == BF16 ? CUDA_R_16BF
                          : dtype == F32  ? CUDA_R_32F
                                          : CUDA_R_64F;
    cublasComputeType_t compute = dtype == F64                    ? CUBLAS_COMPUTE_64F
                                  : problem->f16_accumulation     ? CUBLAS_COMPUTE_16F
                                  : dtype == F32 && problem->tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                  : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t operation = &choice->operation;
    check(blas,
          blas->cublasLtMatmulDescInit_internal(
              operation, sizeof *operation, compute,
              dtype == F64 || problem->f16_accumulation ? type : CUDA_R_32F),
          "describe a product");
    for (int i = 0; i < 2; i++)
        SET(blas, MatmulDesc, operation,
            i ? CUBLASLT_MATMUL_DESC_TRANSB : CUBLASLT_MATMUL_DESC_TRANSA, int32_t,
            problem->operands[i].transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (problem->bias_alignment)
        SET(blas, MatmulDesc, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t,
            CUBLASLT_EPILOGUE_BIAS);
    for (int i = 0; i < 3; i++) {
        const Operand *x = &problem->operands[i];
        cublasLtMatrixLayout_t layout = &choice->layouts[i];
        check(blas,
              blas->cublasLtMatrixLayoutInit_internal(layout, sizeof *layout, type,
                                                      (uint64_t)x->rows, (uint64_t)x->columns,
                                                      x->leading),
              "describe a matrix");
        SET(blas, MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t,
            (int32_t)problem->batch);
        SET(blas, MatrixLayout, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t,
            x->batch_stride);
    }
}

static void choose(Blas *blas, const Problem *problem, const void *bias, Choice *choice) {
    static const cublasLtMatmulPreferenceAttributes_t alignments[] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    describe_operation(blas, problem, choice);
    if (bias)
        SET(blas, MatmulDesc, &choice->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, const void *,
            bias);
    cublasLtMatmulPreferenceOpaque_t wishes;
    check(blas, blas->cublasLtMatmulPreferenceInit_internal(&wishes, sizeof wishes),
          "take preferences");
    SET(blas, MatmulPreference, &wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
        MAX_WORKSPACE);
    if (problem->no_split_k || !problem->reduced_precision_sums)
        SET(blas, MatmulPreference, &wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
            problem->no_split_k ? CUBLASLT_REDUCTION_SCHEME_NONE
                                : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (int i = 0; i < 4; i++) {
        /* The bias has no preference of its own: it must be as aligned as the result. */
        int64_t bytes = problem->operands[i < 2 ? i : 2].alignment;
        if (i >= 2 && bias && problem->bias_alignment < bytes)
            bytes = problem->bias_alignment;
        SET(blas, MatmulPreference, &wishes, alignments[i], uint32_t, (uint32_t)bytes);
    }
    int found = 0;
    cublasLtMatmulHeuristicResult_t guesses[MOST_GUESSES];
    cublasLtMatrixLayout_t layouts = choice->layouts;
    check(blas,
          blas->cublasLtMatmulAlgoGetHeuristic(blas->handle, &choice->operation, &layouts[0],
                                               &layouts[1], &layouts[2], &layouts[2], &wishes,
                                               (int)problem->algorithm + 1, guesses, &found),
          "choose an algorithm");
    check(blas, found ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED, "choose an algorithm");
    choice->best = guesses[found - 1];
}

typedef struct {
    Blas *blas;
    const Product *product;
    Choice choice; /* a copy, so that the lock need not be held while it runs */
} Lookup;

static void look_up(void *context) {
    Lookup *lookup = context;
    Blas *blas = lookup->blas;
    const void *bias = lookup->product->bias;
    if (!blas->handle)
        start(blas);
    Problem problem = problem_of(lookup->product);
    void **known = table_slot(&blas->arena, &blas->choices, &problem, sizeof problem);
    if (!*known) {
        choose(blas, &problem, bias, &lookup->choice);
        *known = arena_copy(&blas->arena, &lookup->choice, sizeof lookup->choice);
    }
    lookup->choice = *(const Choice *)*known;
    if (bias)
        SET(blas, MatmulDesc, &lookup->choice.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
            const void *, bias);
}

bool blas_multiply(Blas *blas, const Product *p, Scratch *scratch, void *stream, Error *error) {
    Lookup lookup = {blas, p};
    pthread_mutex_lock(&blas->lock);
    if (blas->choices.count > MAX_CHOICES) {
        arena_free(&blas->arena);
        blas->choices = (Table){0};
    }
    bool chosen = arena_try(&blas->arena, look_up, &lookup, error);
    pthread_mutex_unlock(&blas->lock);
    if (!chosen)
        return false;

    Choice *c = &lookup.choice;
    size_t bytes = c->best.workspaceSize;
    void *workspace = bytes ? scratch->take(scratch, bytes, error) : NULL;
    if (bytes && !workspace)
        return false;
    const void *one = p->dtype == F64       ? (const void *)&(double){1}
                      : p->f16_accumulation ? (const void *)&(uint16_t){F16_ONE}
                                            : &(float){1};
    cublasStatus_t status = blas->cublasLtMatmul(
        blas->handle, &c->operation, one, p->b.data, &c->layouts[0], p->a.data, &c->layouts[1],
        &(double){0} /* is 0 in each type */, p->out, &c->layouts[2], p->out, &c->layouts[2],
        &c->best.algo, workspace, bytes, stream);
    return succeeds(blas, status, "multiply", error);
}
