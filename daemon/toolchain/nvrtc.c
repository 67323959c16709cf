#include <dlfcn.h>
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/toolchain/compilers.h"

/* Without contraction a value does not depend on what it was fused with. NVRTC's own cache would
 * load the driver, which the daemon does without. The last two came with NVRTC 12.4 and 12.9. */
const char nvrtc_flags[] = "--std=c++17 --fmad=false -default-device -w -minimal --no-cache";

// clang-format off
#define FUNCTIONS(X) \
    X(nvrtcCreateProgram) X(nvrtcCompileProgram) X(nvrtcDestroyProgram) X(nvrtcGetErrorString) \
    X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) \
    X(nvrtcGetPTXSize) X(nvrtcGetPTX) X(nvrtcGetNumSupportedArchs) X(nvrtcGetSupportedArchs) \
    X(nvrtcVersion)
// clang-format on

enum { MAX_CAPABILITIES = 256 };

struct Nvrtc {
#define X(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    FUNCTIONS(X)
#undef X
    int unknown_flags;                  /* at the end of nvrtc_flags */
    int capabilities[MAX_CAPABILITIES]; /* that it knows, in rising order; then zeros */
};

Nvrtc *nvrtc_load(const Paths *paths, Error *error) {
    if (!paths->nvrtc[0]) {
        error_set(error, ERROR_COMPILER,
                  "NVRTC was not found: install the wheel nvidia-cuda-nvrtc or a CUDA toolkit, or "
                  "set GCD_NVRTC_DIR to the directory of libnvrtc.so");
        return NULL;
    }
    /* NVRTC opens its builtins by their bare name, which finds them only if they are loaded. */
    void *library = dlopen(paths->nvrtc_builtins, RTLD_NOW) ? dlopen(paths->nvrtc, RTLD_NOW) : NULL;
    Nvrtc *nvrtc = library ? calloc(1, sizeof *nvrtc) : NULL;
    bool complete = nvrtc;
#define X(name) complete = complete && (nvrtc->name = dlsym(library, #name));
    FUNCTIONS(X)
#undef X
    if (!complete) {
        const char *cause = dlerror();
        error_set(error, ERROR_COMPILER, "cannot load NVRTC: %s", cause ? cause : "out of memory");
        free(nvrtc);
        return NULL;
    }
    int major = 0, minor = 0, count = 0;
    if (nvrtc->nvrtcGetNumSupportedArchs(&count) == NVRTC_SUCCESS && count <= MAX_CAPABILITIES)
        nvrtc->nvrtcGetSupportedArchs(nvrtc->capabilities);
    nvrtc->nvrtcVersion(&major, &minor);
    nvrtc->unknown_flags = (major * 10 + minor < 124) + (major * 10 + minor < 129);
    return nvrtc;
}

static bool fail(const Nvrtc *nvrtc, nvrtcProgram program, nvrtcResult result, Error *error) {
    size_t size = 0;
    nvrtc->nvrtcGetProgramLogSize(program, &size);
    char *log = calloc(1, size + 1);
    if (log && size)
        nvrtc->nvrtcGetProgramLog(program, log);
    error_set(error, ERROR_COMPILER, "%s: %.1500s", nvrtc->nvrtcGetErrorString(result),
              log ? log : "");
    free(log);
    return false;
}

static nvrtcResult take_binary(const Nvrtc *nvrtc, nvrtcProgram program, bool is_ptx,
                               Bytes *binary) {
    nvrtcResult result =
        (is_ptx ? nvrtc->nvrtcGetPTXSize : nvrtc->nvrtcGetCUBINSize)(program, &binary->len);
    if (result != NVRTC_SUCCESS)
        return result;
    binary->data = malloc(binary->len);
    result = binary->data ? (is_ptx ? nvrtc->nvrtcGetPTX
                                    : nvrtc->nvrtcGetCUBIN)(program, (char *)binary->data)
                          : NVRTC_ERROR_OUT_OF_MEMORY;
    if (result != NVRTC_SUCCESS) {
        free(binary->data);
        binary->data = NULL;
    }
    return result;
}

/* The latest that NVRTC knows and the target can run. The driver compiles its PTX for a later card.
 */
static int choose_capability(const Nvrtc *nvrtc, const Target *target) {
    int chosen = target->capability;
    for (size_t i = 0; i < MAX_CAPABILITIES; i++)
        if (nvrtc->capabilities[i] && nvrtc->capabilities[i] <= target->capability)
            chosen = nvrtc->capabilities[i];
    return chosen;
}

bool nvrtc_build(const Nvrtc *nvrtc, const Target *target, const char *unit, Bytes *binary,
                 Error *error) {
    char flags[sizeof nvrtc_flags + 64];
    const char *options[8];
    int capability = choose_capability(nvrtc, target);
    bool is_ptx = capability != target->capability;
    bool is_hoppers_own = strstr(unit, "wgmma."); /* no later card could run it */
    snprintf(flags, sizeof flags, "--gpu-architecture=%s_%d%s %s", is_ptx ? "compute" : "sm",
             capability, is_hoppers_own ? "a" : "", nvrtc_flags);
    int count = flags_split(flags, options, 0) - nvrtc->unknown_flags;

    nvrtcProgram program = NULL;
    nvrtcResult result = nvrtc->nvrtcCreateProgram(&program, unit, "prelude", 0, NULL, NULL);
    if (result == NVRTC_SUCCESS)
        result = nvrtc->nvrtcCompileProgram(program, count, options);
    if (result == NVRTC_SUCCESS)
        result = take_binary(nvrtc, program, is_ptx, binary);
    bool built = result == NVRTC_SUCCESS || fail(nvrtc, program, result, error);
    nvrtc->nvrtcDestroyProgram(&program);
    return built;
}
