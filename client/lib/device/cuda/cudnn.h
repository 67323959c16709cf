/* Convolutions by cuDNN, on one GPU. Its context must be current. */
#pragma once

#include "client/lib/device/device.h"

/* It starts as zeros but for the lock, and loads nothing until the first convolution. */
typedef struct {
    pthread_mutex_t lock; /* a handle has one stream at a time */
    struct Cudnn *library;
} Dnn;

bool dnn_convolve(Dnn *dnn, const Convolution *convolution, Scratch *scratch, void *stream,
                  Error *error);
void dnn_close(Dnn *dnn);
