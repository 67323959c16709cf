/* Reading the safetensors format. Both functions fail the folder's arena on a mistake. */
#pragma once

#include "client/lib/export/folder.h"
#include "client/lib/host/tensor.h"

typedef struct {
    Folder *folder;
    json_t *header;
    Bytes data;
} Safetensors;

Safetensors safetensors_open(Folder *folder, Bytes file);
/* It is contiguous, and lies in the file, where it may be unaligned. It has NO_DTYPE if the file
 * has no such tensor. */
Tensor safetensors_find(const Safetensors *file, const char *name);
