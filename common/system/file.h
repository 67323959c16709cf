/* Whole reads and writes on a descriptor. Both set errno when they fail. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

bool file_write(int file, const void *data, size_t size);
/* Reads to the end, and adds a zero byte. The caller frees the result. Over `limit` bytes is EFBIG.
 */
char *file_read(int file, size_t limit, size_t *size);
