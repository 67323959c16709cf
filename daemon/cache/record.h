/* An entry, and the sealed form in which it leaves the cache (proto/record.proto). */
#pragma once

#include "daemon/cache/key.h"

typedef struct {
    Key key;
    const char *target, *request;
    size_t calls;
    Bytes artifact;
    size_t kernels;
    Key *kernel_keys;
    Bytes *binaries;
    const char **sources;
    double compile_seconds;
    bool was_damaged; /* it takes the place of one that failed its checksum */
} CacheEntry;

/* It begins the second line of a verdict's request, and the choice's key follows. */
#define VERDICT_MARK "# choice "

enum { SEAL_BYTES = 32 };

typedef struct {
    uint8_t bytes[SEAL_BYTES];
} Secret;

/* With a secret the seal is a signature, and with NULL a checksum. */
Bytes record_seal(Arena *arena, const CacheEntry *entry, const Secret *secret);
/* Fails the arena unless the seal is right, before it reads anything else. */
CacheEntry record_open(Arena *arena, Bytes sealed, const Secret *secret);
/* A compile time that is safe to compute with, whatever a file says. */
double record_plausible_seconds(double seconds);
