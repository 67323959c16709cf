/* The emulator's stand-in for cuDNN. */
#pragma once

#include "client/lib/device/device.h"

size_t emu_convolution_scratch_bytes(const Convolution *convolution);
void emu_convolve(const Convolution *convolution, double *scratch);
