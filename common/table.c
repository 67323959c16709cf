#include "common/table.h"

#include <string.h>

typedef struct TableEntry {
    void *value;
    uint64_t hash;
    size_t size;
    char key[];
} TableEntry;

uint64_t table_hash(const void *key, size_t size) {
    uint64_t hash = size;
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        if (size - at >= sizeof word) /* a copy of a known size is one load */
            memcpy(&word, (const char *)key + at, sizeof word);
        else
            memcpy(&word, (const char *)key + at, size - at);
        hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
        hash ^= hash >> 29;
    }
    return hash;
}

static TableEntry **probe(const Table *table, uint64_t hash, const void *key, size_t size) {
    for (size_t at = hash;; at++) {
        TableEntry **place = &table->entries[at & (table->capacity - 1)], *entry = *place;
        if (!entry ||
            (entry->hash == hash && entry->size == size && !memcmp(entry->key, key, size)))
            return place;
    }
}

static void grow(Arena *arena, Table *table) {
    Table larger = {.count = table->count, .capacity = table->capacity ? 2 * table->capacity : 16};
    larger.entries = NEW_ARRAY(arena, TableEntry *, larger.capacity);
    for (size_t i = 0; i < table->capacity; i++) {
        TableEntry *entry = table->entries[i];
        if (entry)
            *probe(&larger, entry->hash, entry->key, entry->size) = entry;
    }
    *table = larger;
}

void **table_slot(Arena *arena, Table *table, const void *key, size_t size) {
    if (2 * table->count >= table->capacity)
        grow(arena, table);
    uint64_t hash = table_hash(key, size);
    TableEntry **place = probe(table, hash, key, size);
    if (!*place) {
        TableEntry *entry = arena_alloc(arena, 1, sizeof *entry + size);
        entry->hash = hash;
        entry->size = size;
        memcpy(entry->key, key, size);
        *place = entry;
        table->count++;
    }
    return &(*place)->value;
}
