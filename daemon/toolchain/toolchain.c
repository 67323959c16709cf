#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <uv.h>

#include "daemon/toolchain/compilers.h"
#include "kernel_sources.h"

struct Toolchain {
    Places places;
    char cuda_identity[256], emu_identity[512];
    uv_mutex_t lock; /* over the loading of NVRTC */
    Nvrtc *nvrtc;
};

Toolchain *toolchain_new(const Places *places) {
    Toolchain *toolchain = calloc(1, sizeof *toolchain);
    if (!toolchain || uv_mutex_init(&toolchain->lock) != 0) {
        free(toolchain);
        return NULL;
    }
    toolchain->places = *places;
    /* NVRTC reports no patch level. Its file's size tells two patches apart. */
    struct stat library = {0};
    struct utsname host = {0};
    stat(places->nvrtc, &library);
    uname(&host);
    snprintf(toolchain->cuda_identity, sizeof toolchain->cuda_identity, "nvrtc %s (%lld bytes) %s",
             places->nvrtc_version, (long long)library.st_size, nvrtc_flags);
    snprintf(toolchain->emu_identity, sizeof toolchain->emu_identity, "c++ on %s %s", host.machine,
             host_flags);
    return toolchain;
}

void toolchain_free(Toolchain *toolchain) {
    uv_mutex_destroy(&toolchain->lock);
    free(toolchain->nvrtc);
    free(toolchain);
}

int flags_split(char *flags, const char **words, int count) {
    for (char *rest, *word = strtok_r(flags, " ", &rest); word; word = strtok_r(NULL, " ", &rest))
        words[count++] = word;
    return count;
}

char *toolchain_unit(Arena *arena, const Target *target, const char *kernel) {
    return arena_format(arena, "%s%s%s%s%s#line 1 \"kernel\"\n%s",
                        target->emulated ? source_emu_abi_h : "",
                        target->emulated ? source_emu_cuh : source_cuda_cuh, source_prelude_cuh,
                        source_reduce_cuh, source_philox_cuh, kernel);
}

const char *toolchain_identity(const Toolchain *toolchain, const Target *target) {
    return target->emulated ? toolchain->emu_identity : toolchain->cuda_identity;
}

bool toolchain_build(Toolchain *toolchain, const Target *target, const char *unit, Bytes *binary,
                     Error *error) {
    if (target->emulated)
        return host_build(unit, binary, error);
    uv_mutex_lock(&toolchain->lock);
    if (!toolchain->nvrtc)
        toolchain->nvrtc = nvrtc_load(&toolchain->places, error);
    const Nvrtc *nvrtc = toolchain->nvrtc;
    uv_mutex_unlock(&toolchain->lock);
    return nvrtc && nvrtc_build(nvrtc, target->name, unit, binary, error);
}

void toolchain_warm(Toolchain *toolchain) {
    static const char unit[] = "__global__ void warm(float *x) { *x = expf(*x); }";
    Error ignored;
    Bytes binary;
    if (toolchain_build(toolchain, target_named("sm_90", &ignored), unit, &binary, &ignored))
        free(binary.data);
}
