/* Keys and checksums: BLAKE2b over a list of parts. */
#pragma once

#include "common/wire.h"

enum { KEY_BYTES = 20 };

typedef struct {
    char hex[2 * KEY_BYTES + 1];
} Key;

Key key_of_bytes(const Bytes *parts, size_t count);
/* All that the compiler reads, as text. Protobuf's own bytes would not do: they are not canonical.
 */
char *key_request_text(Arena *arena, const Graph *graph, const Options *options);
Key key_of_graph(const char *request_text, const char *toolchain);
Key key_of_kernel(const char *unit, const char *target, const char *toolchain);
Key key_of_verdict(const char *choice, const char *card);
/* False if the text is not a whole key. */
bool key_parse(Key *key, const char *text);
/* Whether it is some hexadecimal digits. */
bool key_is_prefix(const char *text);
bool key_equal(const Key *a, const Key *b);
