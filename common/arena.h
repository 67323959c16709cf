/* Memory that is freed all at once, and the way to abandon work that uses nothing else.
 *
 * Code that owns only arena memory runs under arena_try(). There allocation never returns NULL and
 * arena_fail() never returns: both unwind to the innermost arena_try(), which hands the error back
 * as a value. Code that holds a file, a lock or a library's handle must not let that happen. */
#pragma once

#include <stddef.h>
#include <stdnoreturn.h>

#include "common/error.h"

/* Zero-initialise it to get an empty arena. */
typedef struct {
    struct ArenaBlock *blocks;
    char *next, *end;
    size_t reserved, limit; /* bytes; a limit of 0 is 4 GiB */
    struct ArenaTry *innermost;
} Arena;

bool arena_try(Arena *arena, void (*body)(void *context), void *context, Error *error);
noreturn void arena_fail(Arena *arena, ErrorCode code, const char *format, ...) PRINTF_LIKE(3, 4);
noreturn void arena_raise(Arena *arena, const Error *error);
void arena_free(Arena *arena);
size_t arena_limit(const Arena *arena);

/* Zeroed, and aligned for any type. */
void *arena_alloc(Arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
/* The copy is followed by a zero byte. */
void *arena_copy(Arena *arena, const void *data, size_t size) __attribute__((returns_nonnull));
char *arena_format(Arena *arena, const char *format, ...) PRINTF_LIKE(2, 3);
/* Makes room for element number `count` of an array that has only ever grown by this function. */
void *arena_grow(Arena *arena, void *array, size_t count, size_t size)
    __attribute__((returns_nonnull));

#define NEW(arena, type) ((type *)arena_alloc(arena, 1, sizeof(type)))
#define NEW_ARRAY(arena, type, count) ((type *)arena_alloc(arena, count, sizeof(type)))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* Appends to an array and its count, such as a repeated field of a message. */
#define APPEND(arena, array, count, item)                                                          \
    do {                                                                                           \
        __typeof__(*(array)) appended = (item);                                                    \
        (array) = arena_grow(arena, array, count, sizeof appended);                                \
        (array)[(count)++] = appended;                                                             \
    } while (0)

#define LIST(type)                                                                                 \
    struct {                                                                                       \
        type *at;                                                                                  \
        size_t count;                                                                              \
    }
#define PUSH(arena, list, item) APPEND(arena, (list).at, (list).count, item)
/* Loops over a list of pointers, including those that the loop's body pushes. */
// NOLINTBEGIN(bugprone-macro-parentheses): `item` is declared
#define EACH(item, list)                                                                           \
    for (size_t item##_at = 0, item##_go = 1; item##_go; item##_go = 0)                            \
        for (__typeof__(*(list).at) item;                                                          \
             item##_at < (list).count && ((item) = (list).at[item##_at], 1); item##_at++)
// NOLINTEND(bugprone-macro-parentheses)
