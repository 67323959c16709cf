/* Linked into gcdd-faulty alone, in place of the C library's functions (ld --wrap), for gcd and
 * SQLite alike. The file that $FAULTS names holds two 64-bit countdowns, which a test sets: the
 * allocation or the write that takes one from 1 to 0 fails. */
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include <uv.h>

enum { ALLOCATION, WRITE, KINDS };

static _Atomic int64_t *countdowns;

static bool strikes(int kind, int cause) {
    bool now = countdowns && atomic_fetch_sub(&countdowns[kind], 1) == 1;
    errno = now ? cause : errno;
    return now;
}

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the linker's names
#define FAULTY(type, name, parameters, arguments, kind, cause, failure)                            \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters {                                                                \
        return strikes(kind, cause) ? failure : __real_##name arguments;                           \
    }

// clang-format off
FAULTY(void *, malloc, (size_t size), (size), ALLOCATION, ENOMEM, NULL)
FAULTY(void *, calloc, (size_t count, size_t size), (count, size), ALLOCATION, ENOMEM, NULL)
FAULTY(void *, realloc, (void *old, size_t size), (old, size), ALLOCATION, ENOMEM, NULL)
FAULTY(ssize_t, pwrite64, (int file, const void *data, size_t size, off_t at),
       (file, data, size, at), WRITE, EIO, -1)
FAULTY(int, ftruncate64, (int file, off_t size), (file, size), WRITE, EIO, -1)
FAULTY(int, fdatasync, (int file), (file), WRITE, EIO, -1)
// clang-format on

/* libuv aborts if it cannot grow its table of descriptors, so it is spared. */
__attribute__((constructor)) static void set_up(void) {
    const char *path = getenv("FAULTS");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    void *shared =
        mmap(NULL, KINDS * sizeof *countdowns, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED)
        abort();
    close(file);
    countdowns = shared;
    uv_replace_allocator(__real_malloc, __real_realloc, __real_calloc, free);
}
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses)
