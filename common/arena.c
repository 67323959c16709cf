#include "common/arena.h"

#include <setjmp.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__SANITIZE_ADDRESS__) || defined(FUZZING)
enum { BLOCK_BYTES = 0 }; /* a block for each allocation, so that the sanitizer sees its bounds */
#else
enum { BLOCK_BYTES = 64 << 10 };
#endif

/* A request that needs more than this is refused, whatever the machine has. */
static const size_t ARENA_LIMIT = (size_t)4 << 30;

struct ArenaBlock {
    struct ArenaBlock *previous;
    bool is_huge;
    alignas(max_align_t) char data[];
};

/* A large arena goes on in huge pages. Small ones would cost a large compile a fifth of its time.
 */
enum {
    LARGE_ARENA = 16 << 20,
    HUGE_BLOCK = 4 << 20,
    HUGE_BYTES = HUGE_BLOCK - sizeof(struct ArenaBlock),
};

struct ArenaTry {
    jmp_buf target;
    Error *error;
};

bool arena_try(Arena *arena, void (*body)(void *context), void *context, Error *error) {
    struct ArenaTry attempt = {.error = error}, *outer = arena->innermost;
    arena->innermost = &attempt;
    if (setjmp(attempt.target)) {
        arena->innermost = outer;
        return false;
    }
    body(context);
    arena->innermost = outer;
    return true;
}

void arena_raise(Arena *arena, const Error *error) {
    *arena->innermost->error = *error;
    longjmp(arena->innermost->target, 1);
}

void arena_fail(Arena *arena, ErrorCode code, const char *format, ...) {
    Error error;
    va_list args;
    va_start(args, format);
    error_set_list(&error, code, format, args);
    va_end(args);
    arena_raise(arena, &error);
}

void arena_free(Arena *arena) {
    for (struct ArenaBlock *block = arena->blocks, *previous; block; block = previous) {
        previous = block->previous;
        if (block->is_huge)
            munmap(block, HUGE_BLOCK);
        else
            free(block);
    }
    *arena = (Arena){0};
}

static struct ArenaBlock *map_huge_block(void) {
    struct ArenaBlock *block =
        mmap(NULL, HUGE_BLOCK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED)
        return NULL;
    madvise(block, HUGE_BLOCK, MADV_HUGEPAGE);
    block->is_huge = true;
    return block;
}

size_t arena_limit(const Arena *arena) {
    return arena->limit ? arena->limit : ARENA_LIMIT;
}

static char *add_block(Arena *arena, size_t bytes) {
    size_t limit = arena_limit(arena);
    if (bytes > limit - arena->reserved)
        arena_fail(arena, ERROR_MEMORY, "the request needs over %zu GiB", limit >> 30);
    struct ArenaBlock *block =
        bytes == HUGE_BYTES ? map_huge_block() : calloc(1, sizeof *block + bytes);
    if (!block)
        arena_fail(arena, ERROR_MEMORY, "out of memory");
    block->previous = arena->blocks;
    arena->blocks = block;
    arena->reserved += bytes;
    return block->data;
}

void *arena_alloc(Arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes))
        bytes = ARENA_LIMIT + 1;
    size_t shared = arena->reserved < LARGE_ARENA ? BLOCK_BYTES : HUGE_BYTES;
    if (bytes > shared / 4 || !BLOCK_BYTES)
        return add_block(arena, bytes);

    bytes = (bytes + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);
    if (!arena->next || bytes > (size_t)(arena->end - arena->next)) {
        arena->next = add_block(arena, shared);
        arena->end = arena->next + shared;
    }
    arena->next += bytes;
    return arena->next - bytes;
}

void *arena_copy(Arena *arena, const void *data, size_t size) {
    void *copy = arena_alloc(arena, size + 1, 1);
    return size ? memcpy(copy, data, size) : copy;
}

char *arena_format(Arena *arena, const char *format, ...) {
    char start[256];
    va_list args;
    va_start(args, format);
    size_t size = (size_t)vsnprintf(start, sizeof start, format, args) + 1;
    va_end(args);
    if (size <= sizeof start)
        return arena_copy(arena, start, size);
    char *string = arena_alloc(arena, size, 1);
    va_start(args, format);
    vsnprintf(string, size, format, args);
    va_end(args);
    return string;
}

/* The capacity is not stored: it is the count rounded up to a power of two, and at least 4. */
void *arena_grow(Arena *arena, void *array, size_t count, size_t size) {
    if (count == 0)
        return arena_alloc(arena, 4, size);
    if (count < 4 || (count & (count - 1)))
        return array;
    return memcpy(arena_alloc(arena, 2 * count, size), array, count * size);
}
