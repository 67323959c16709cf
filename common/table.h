/* A hash table in an arena, from strings of bytes to pointers. It cannot be iterated, so keys may
 * hold addresses without making any result depend on them. */
#pragma once

#include <stdint.h>

#include "common/arena.h"

/* Zero-initialise it to get an empty table. */
typedef struct {
    struct TableEntry **entries;
    size_t count, capacity;
} Table;

/* Where the key's value is kept: NULL for a new key. The address stays valid as the table grows. */
void **table_slot(Arena *arena, Table *table, const void *key, size_t size);
uint64_t table_hash(const void *key, size_t size);
