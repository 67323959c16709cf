#include "daemon/cache/key.h"

#include <inttypes.h>
#include <sodium.h>
#include <string.h>

#include "build_info.h"
#include "common/abilities.h"
#include "common/graph/graph.h"

Key key_of_bytes(const Bytes *parts, size_t count) {
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, KEY_BYTES);
    for (size_t i = 0; i < count; i++) {
        uint64_t length = parts[i].len; /* so that parts cannot run into each other */
        crypto_generichash_update(&state, (const uint8_t *)&length, sizeof length);
        crypto_generichash_update(&state, parts[i].data, parts[i].len);
    }
    uint8_t digest[KEY_BYTES];
    Key key;
    crypto_generichash_final(&state, digest, sizeof digest);
    sodium_bin2hex(key.hex, sizeof key.hex, digest, sizeof digest);
    return key;
}

static Key key_of_strings(const char *a, const char *b, const char *c) {
    const Bytes parts[] = {
        {strlen(a), (uint8_t *)a}, {strlen(b), (uint8_t *)b}, {strlen(c), (uint8_t *)c}};
    return key_of_bytes(parts, COUNT_OF(parts));
}

char *key_request_text(Arena *arena, const Graph *graph, const Options *options) {
    Text text = text_new(arena);
    text_add(&text, "# target %s%s%s\n", options->target, options->hosted ? ", hosted" : "",
             options->wide_index ? ", wide index" : "");
    if (options->abilities) {
        text_put(&text, "# abilities");
        abilities_print(&text, options->abilities);
        text_put(&text, "\n");
    }
    for (size_t i = 0; i < options->n_unaligned; i++)
        text_add(&text, "# input %u is unaligned\n", options->unaligned[i]);
    for (size_t i = 0; i < options->n_bounds; i++)
        if (options->bounds[i] > 0)
            text_add(&text, "# symbol %zu is at most %" PRId64 "\n", i, options->bounds[i]);
    for (size_t i = 0; i < options->n_incoming; i++)
        text_add(&text, "# differentiable output %u gets a gradient\n", options->incoming[i]);
    for (size_t i = 0; i < options->n_picks; i++)
        text_add(&text, "%s %u%s", i ? "" : "# picks", options->picks[i],
                 i + 1 < options->n_picks ? "" : "\n");
    for (size_t i = 0; i < options->n_skips; i++) {
        const Gcd__Skip *skip = options->skips[i];
        if (!graph_is_word(skip->pass))
            arena_fail(arena, ERROR_INVALID, "the name of a pass to skip is not a word");
        text_add(&text, "# skip %s %u to %u\n", skip->pass, skip->first, skip->last);
    }
    graph_print(&text, graph);
    return text.data;
}

Key key_of_graph(const char *request_text, const char *toolchain) {
    return key_of_strings(GCD_BUILD, toolchain, request_text);
}

/* The build is left out: a new gcd that emits the same text can use the old one's binary. */
Key key_of_kernel(const char *unit, const char *target, const char *toolchain) {
    return key_of_strings(target, toolchain, unit);
}

Key key_of_verdict(const char *choice, const char *card) {
    return key_of_strings("verdict 1", card, choice);
}

bool key_is_prefix(const char *text) {
    return *text && !text[strspn(text, "0123456789abcdef")];
}

bool key_parse(Key *key, const char *text) {
    bool whole = key_is_prefix(text) && strlen(text) == sizeof key->hex - 1;
    *key = (Key){0};
    if (whole)
        memcpy(key->hex, text, sizeof key->hex);
    return whole;
}

bool key_equal(const Key *a, const Key *b) {
    return !strcmp(a->hex, b->hex);
}
