/* A cuBLASLt that multiplies nothing. For each choice of an algorithm it prints the type in which
 * it was asked to add, and the ways in which it may split a sum. The numbers are cublasLt.h's. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { COMPUTE_16F = 64, SCALE_16F = 2, SCHEME_MASK = 3, IN_COMPUTE_TYPE = 2, ALL_SCHEMES = 7 };
enum { ALLOC_FAILED = 3, INVALID_VALUE = 7 };

static int compute;
static uint32_t schemes;

int cublasLtCreate(void **handle) {
    *handle = &compute;
    return getenv("FAKE_FULL") ? ALLOC_FAILED : 0;
}

const char *cublasLtGetStatusName(void) {
    return "a status";
}

int cublasLtMatmulDescInit_internal(void *operation, size_t size, int compute_type, int scale) {
    compute = compute_type;
    schemes = ALL_SCHEMES;
    return operation && size && (compute == COMPUTE_16F) == (scale == SCALE_16F) ? 0
                                                                                 : INVALID_VALUE;
}

int cublasLtMatmulPreferenceSetAttribute(void *wishes, int attribute, const uint32_t *value) {
    schemes = attribute == SCHEME_MASK ? *value : schemes;
    return wishes ? 0 : INVALID_VALUE;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *wishes, int wanted, void *results, int *found) {
    fprintf(stderr, "adds in %s, splits %s\n", compute == COMPUTE_16F ? "f16" : "f32",
            schemes == IN_COMPUTE_TYPE ? "in full precision"
            : schemes                  ? "freely"
                                       : "never");
    *found = wanted;
    return handle && operation && a && b && c && d && wishes && results ? 0 : INVALID_VALUE;
}

#define SUCCEEDS(name)                                                                             \
    int name(void) {                                                                               \
        return 0;                                                                                  \
    }
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtMatmul)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutInit_internal)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceInit_internal)
