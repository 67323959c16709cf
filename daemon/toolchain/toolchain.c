#include "daemon/toolchain/toolchain.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <uv.h>

#include "common/text.h"
#include "daemon/toolchain/compilers.h"
#include "kernel_sources.h"

struct Toolchain {
    Paths paths;
    char cuda_identity[256], emu_identity[512];
    uv_mutex_t lock; /* over the loading of NVRTC */
    Nvrtc *nvrtc;
};

Toolchain *toolchain_new(const Paths *paths) {
    Toolchain *toolchain = calloc(1, sizeof *toolchain);
    if (!toolchain || uv_mutex_init(&toolchain->lock) != 0) {
        free(toolchain);
        return NULL;
    }
    toolchain->paths = *paths;
    /* NVRTC reports no patch level. Its file's size tells two patches apart. */
    struct stat library = {0};
    struct utsname os = {0};
    stat(paths->nvrtc, &library);
    uname(&os);
    snprintf(toolchain->cuda_identity, sizeof toolchain->cuda_identity, "nvrtc %s (%lld bytes) %s",
             paths->nvrtc_version, (long long)library.st_size, nvrtc_flags);
    snprintf(toolchain->emu_identity, sizeof toolchain->emu_identity, "c++ on %s %s", os.machine,
             cxx_flags);
    return toolchain;
}

void toolchain_free(Toolchain *toolchain) {
    uv_mutex_destroy(&toolchain->lock);
    free(toolchain->nvrtc);
    free(toolchain);
}

/* Only the kernels that name a main loop pay for compiling it. The line becomes a comment. */
static const char *add_main_loop(Text *unit, const Target *target, const char *kernel) {
    static const struct {
        const char *line, *source;
    } loops[] = {{"#include \"attention.cuh\"", source_attention_cuh},
                 {"#include \"product.cuh\"", source_product_cuh}};
    for (size_t i = 0; i < COUNT_OF(loops); i++) {
        if (strncmp(kernel, loops[i].line, strlen(loops[i].line)) != 0)
            continue;
        text_add(unit, "%s%s%s", target->emulated ? source_mma_emu_cuh : source_mma_cuda_cuh,
                 source_fragments_cuh, loops[i].source);
        return "// ";
    }
    return "";
}

char *toolchain_unit(Arena *arena, const Target *target, const char *kernel) {
    Text unit = text_new(arena);
    text_add(&unit, "%s%s%s%s%s", target->emulated ? source_emu_abi_h : "",
             target->emulated ? source_emu_cuh : source_cuda_cuh, source_prelude_cuh,
             source_reduce_cuh, source_philox_cuh);
    const char *comment = add_main_loop(&unit, target, kernel);
    text_add(&unit, "#line 1 \"kernel\"\n%s%s", comment, kernel);
    return unit.data;
}

const char *toolchain_identity(const Toolchain *toolchain, const Target *target) {
    return target->emulated ? toolchain->emu_identity : toolchain->cuda_identity;
}

bool toolchain_build(Toolchain *toolchain, const Target *target, const char *unit, Bytes *binary,
                     Error *error) {
    if (target->emulated)
        return cxx_build(unit, binary, error);
    uv_mutex_lock(&toolchain->lock);
    if (!toolchain->nvrtc)
        toolchain->nvrtc = nvrtc_load(&toolchain->paths, error);
    const Nvrtc *nvrtc = toolchain->nvrtc;
    uv_mutex_unlock(&toolchain->lock);
    return nvrtc && nvrtc_build(nvrtc, target, unit, binary, error);
}

void toolchain_warm(Toolchain *toolchain) {
    static const char unit[] = "__global__ void warm(float *x) { *x = expf(*x); }";
    Error ignored;
    Bytes binary;
    if (toolchain_build(toolchain, target_named("sm_90", &ignored), unit, &binary, &ignored))
        free(binary.data);
}
