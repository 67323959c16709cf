/* Runs an exported model once, and prints what comes out. */
#pragma once

#include "client/lib/device/device.h"

/* The inputs are in the safetensors file `data`, or if that is NULL they are the example's. */
bool exported_run(Device *device, const char *directory, const char *data, Error *error);
