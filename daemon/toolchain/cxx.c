/* Builds a kernel for the emulator by running `c++`. Source, messages and result are files in
 * memory, so nothing is left behind if the daemon is killed. */
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/system/file.h"
#include "daemon/toolchain/compilers.h"

/* A sanitized gcd sanitizes its kernels too; they find the runtime in the program that loads them.
 */
#ifdef __SANITIZE_ADDRESS__
#define SANITIZERS " -fsanitize=address,undefined -fno-sanitize-recover=all"
#else
#define SANITIZERS ""
#endif

const char cxx_flags[] =
    "-std=c++17 -O1 -w -pipe -shared -fPIC -fvisibility=hidden -fno-exceptions "
    "-ffp-contract=off -fno-builtin -fno-strict-aliasing -nostdlib" SANITIZERS
    " -o /proc/self/fd/1 -x c++ - -lm -lc";

enum { SOURCE, RESULT, MESSAGES, FILES }; /* numbered as the compiler sees them */

static int run_compiler(const int files[FILES], int *status) {
    char flags[sizeof cxx_flags];
    const char *words[32] = {"c++"};
    flags_split(memcpy(flags, cxx_flags, sizeof flags), words, 1);
    posix_spawn_file_actions_t actions;
    int cause = posix_spawn_file_actions_init(&actions);
    if (cause)
        return cause;
    for (int i = 0; i < FILES && !cause; i++)
        cause = posix_spawn_file_actions_adddup2(&actions, files[i], i);
    pid_t child;
    if (!cause)
        cause = posix_spawnp(&child, words[0], &actions, NULL, (char **)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    while (!cause && waitpid(child, status, 0) < 0)
        cause = errno == EINTR ? 0 : errno;
    return cause;
}

static bool build_with(const int files[FILES], const char *unit, Bytes *binary, Error *error) {
    int status = 0;
    if (!file_write(files[SOURCE], unit, strlen(unit)) || lseek(files[SOURCE], 0, SEEK_SET) < 0)
        return error_set(error, ERROR_SYSTEM, "cannot write a kernel's source: %s",
                         strerror(errno));
    int cause = run_compiler(files, &status);
    if (cause)
        return error_set(error, ERROR_COMPILER,
                         "the emu target needs a C++ compiler, 'c++', on the PATH with which the "
                         "daemon started: %s",
                         strerror(cause));
    int wanted = files[status ? MESSAGES : RESULT];
    char *contents =
        lseek(wanted, 0, SEEK_SET) < 0 ? NULL : file_read(wanted, MAX_FRAME, &binary->len);
    if (contents && !status) {
        binary->data = (uint8_t *)contents;
        return true;
    }
    error_set(error, ERROR_COMPILER, "c++ failed: %.1500s", contents ? contents : strerror(errno));
    free(contents);
    return false;
}

bool cxx_build(const char *unit, Bytes *binary, Error *error) {
    int files[FILES], opened = 0;
    while (opened < FILES && (files[opened] = memfd_create("gcd-emu", MFD_CLOEXEC)) >= 0)
        opened++;
    bool built = opened == FILES
                     ? build_with(files, unit, binary, error)
                     : error_set(error, ERROR_SYSTEM, "cannot make a file: %s", strerror(errno));
    while (opened > 0)
        close(files[--opened]);
    return built;
}
