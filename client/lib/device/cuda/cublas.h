/* Matrix products by cuBLASLt, on one GPU. Its context must be current. */
#pragma once

#include "client/lib/device/device.h"

typedef struct Blas Blas;

/* Loads nothing until the first product. NULL if memory is short. */
Blas *blas_new(void);
void blas_free(Blas *blas);
bool blas_multiply(Blas *blas, const Product *product, Scratch *scratch, void *stream,
                   Error *error);
