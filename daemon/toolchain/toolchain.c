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

typedef struct {
    const char *name, *source;
    const char *twin; /* for the emulator, if it has its own */
} Header;

static const Header headers[] = {
    {"async.cuh", source_async_cuda_cuh, source_async_emu_cuh},
    {"attention.cuh", source_attention_cuh},
    {"flash.cuh", source_flash_cuh},
    {"fragments.cuh", source_fragments_cuh},
    {"gemm.cuh", source_gemm_cuh},
    {"hopper.cuh", source_hopper_cuda_cuh, source_hopper_emu_cuh},
    {"mma.cuh", source_mma_cuda_cuh, source_mma_emu_cuh},
    {"product.cuh", source_product_cuh},
    {"stage.cuh", source_stage_cuh},
    {"stream.cuh", source_stream_cuh},
    {"tile.cuh", source_tile_cuh},
    {"tile_hopper.cuh", source_tile_hopper_cuh},
    {"tile_warps.cuh", source_tile_warps_cuh},
};

typedef struct {
    Text text;
    const Target *target;
    bool has[COUNT_OF(headers)];
} Unit;

/* A kernel pays for compiling only the headers that it names. They go before the source, once each,
 * and the lines that name them become comments. */
static void add_source(Unit *unit, const char *source) {
    static const char directive[] = "\n#include \"";
    Arena *arena = unit->text.arena;
    char *copy = arena_format(arena, "%s", source);
    for (char *line = copy; (line = strstr(line, directive));) {
        const char *name = line + strlen(directive);
        line[1] = line[2] = '/';
        for (size_t i = 0; i < COUNT_OF(headers); i++) {
            const Header *h = &headers[i];
            if (unit->has[i] || strncmp(name, h->name, strlen(h->name)) != 0)
                continue;
            unit->has[i] = true;
            add_source(unit, unit->target->emulated && h->twin ? h->twin : h->source);
        }
    }
    text_put(&unit->text, copy);
}

char *toolchain_unit(Arena *arena, const Target *target, const char *kernel) {
    Unit unit = {text_new(arena), target};
    text_add(&unit.text, "%s%s%s%s%s", target->emulated ? source_emu_abi_h : "",
             target->emulated ? source_emu_cuh : source_cuda_cuh, source_prelude_cuh,
             source_reduce_cuh, source_philox_cuh);
    add_source(&unit, arena_format(arena, "#line 1 \"kernel\"\n%s", kernel));
    return unit.text.data;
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
