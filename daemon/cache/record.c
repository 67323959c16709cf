#include "daemon/cache/record.h"

#include <sodium.h>

#include "common/graph/graph.h"

static void make_seal(uint8_t seal[SEAL_BYTES], Bytes sealed, const Secret *secret) {
    crypto_generichash(seal, SEAL_BYTES, sealed.data + SEAL_BYTES, sealed.len - SEAL_BYTES,
                       secret ? secret->bytes : NULL, secret ? sizeof secret->bytes : 0);
}

Bytes record_seal(Arena *arena, const CacheEntry *entry, const Secret *secret) {
    Gcd__Record *record = MESSAGE(arena, record);
    record->key = (char *)entry->key.hex;
    record->target = (char *)entry->target;
    record->request = (char *)entry->request;
    record->calls = (uint32_t)entry->calls;
    record->artifact = entry->artifact;
    record->compile_seconds = entry->compile_seconds;
    for (size_t i = 0; i < entry->kernels; i++) {
        Gcd__Record__Kernel *kernel = MESSAGE(arena, record__kernel);
        kernel->key = entry->kernel_keys[i].hex;
        kernel->binary = entry->binaries[i];
        kernel->source = (char *)entry->sources[i];
        ADD(arena, record, kernels, kernel);
    }
    Bytes sealed = wire_pack_after(arena, &record->base, SEAL_BYTES);
    make_seal(sealed.data, sealed, secret);
    return sealed;
}

double record_plausible_seconds(double seconds) {
    return seconds >= 0 && seconds < 1e6 ? seconds : 0;
}

CacheEntry record_open(Arena *arena, Bytes sealed, const Secret *secret) {
    uint8_t seal[SEAL_BYTES];
    if (sealed.len >= SEAL_BYTES)
        make_seal(seal, sealed, secret);
    if (sealed.len < SEAL_BYTES || sodium_memcmp(seal, sealed.data, SEAL_BYTES) != 0)
        arena_fail(arena, ERROR_INVALID, "an entry's %s is wrong",
                   secret ? "signature" : "checksum");
    Bytes packed = {sealed.len - SEAL_BYTES, sealed.data + SEAL_BYTES};
    const Gcd__Record *record = UNPACK(arena, record, packed);
    size_t count = record->n_kernels;
    CacheEntry entry = {.target = record->target,
                        .request = record->request,
                        .calls = record->calls,
                        .artifact = record->artifact,
                        .kernels = count,
                        .kernel_keys = NEW_ARRAY(arena, Key, count),
                        .binaries = NEW_ARRAY(arena, Bytes, count),
                        .sources = NEW_ARRAY(arena, const char *, count),
                        .compile_seconds = record_plausible_seconds(record->compile_seconds)};
    bool sound = key_parse(&entry.key, record->key) && graph_is_word(record->target);
    for (size_t i = 0; i < count; i++) {
        sound = sound && key_parse(&entry.kernel_keys[i], record->kernels[i]->key);
        entry.binaries[i] = record->kernels[i]->binary;
        entry.sources[i] = record->kernels[i]->source;
    }
    if (!sound)
        arena_fail(arena, ERROR_INVALID, "an entry has a malformed key or target");
    return entry;
}
