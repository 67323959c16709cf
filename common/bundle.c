#include "common/bundle.h"

#include <errno.h>
#include <string.h>

static const char FIRST_LINE[] = "gcd bundle 1\n";

static void put(Arena *arena, FILE *file, const void *data, size_t size) {
    if ((size && fwrite(data, size, 1, file) != 1) || fflush(file) != 0)
        arena_fail(arena, ERROR_SYSTEM, "cannot write: %s", strerror(errno));
}

void bundle_write_start(Arena *arena, FILE *file) {
    put(arena, file, FIRST_LINE, strlen(FIRST_LINE));
}

void bundle_write(Arena *arena, FILE *file, Bytes entry) {
    uint8_t header[FRAME_HEADER];
    wire_set_frame_length(header, entry.len);
    put(arena, file, header, sizeof header);
    put(arena, file, entry.data, entry.len);
}

static bool take(Arena *arena, FILE *file, void *data, size_t size) {
    bool whole = fread(data, 1, size, file) == size;
    if (ferror(file))
        arena_fail(arena, ERROR_SYSTEM, "cannot read: %s", strerror(errno));
    return whole;
}

void bundle_read_start(Arena *arena, FILE *file) {
    char line[sizeof FIRST_LINE] = "";
    if (!take(arena, file, line, strlen(FIRST_LINE)) || strcmp(line, FIRST_LINE) != 0)
        arena_fail(arena, ERROR_INVALID, "it is not a bundle that this gcd can read");
}

Bytes bundle_read(Arena *arena, FILE *file) {
    uint8_t header[FRAME_HEADER];
    if (take(arena, file, header, sizeof header)) {
        Bytes entry = {wire_frame_length(header)};
        if (entry.len > MAX_FRAME)
            arena_fail(arena, ERROR_INVALID, "an entry of %zu bytes passes the limit of %d",
                       entry.len, MAX_FRAME);
        entry.data = arena_alloc(arena, entry.len, 1);
        if (take(arena, file, entry.data, entry.len) && (entry.len || getc(file) == EOF))
            return entry;
        if (!entry.len)
            arena_fail(arena, ERROR_INVALID, "something follows the bundle's end");
    }
    arena_fail(arena, ERROR_INVALID, "the bundle is cut short");
}
