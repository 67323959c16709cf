/* libFuzzer's targets for all that reads bytes from outside; $FUZZ_READER picks one. A reader may
 * refuse its input. It may not crash, leak or hang, and what it accepts must be safe to use. */
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "common/bundle.h"
#include "common/graph/graph.h"
#include "common/plan/plan.h"
#include "daemon/cache/record.h"
#include "daemon/server/parse.h"
#ifdef WITH_COMPILER
#include "daemon/compiler/compiler.h"
#endif

typedef struct {
    Arena arena;
    Bytes input;
    FILE *file;
} Trial;

static void read_frame(void *context) {
    Trial *t = context;
    if (t->input.len >= FRAME_HEADER && wire_frame_length(t->input.data) <= MAX_FRAME)
        parse_request(&t->arena, (Bytes){t->input.len - FRAME_HEADER, t->input.data + FRAME_HEADER},
                      &(ParsedRequest){0});
}

static const char *checked_text(Arena *arena, const Graph *graph) {
    Text text = text_new(arena);
    graph_validate(arena, graph);
    graph_print(&text, graph);
    return text.data;
}

static void read_graph(void *context) {
    Trial *t = context;
    checked_text(&t->arena, UNPACK(&t->arena, graph, t->input));
}

/* A graph's key is of its text, so that must not change on the way to the daemon. */
static void read_text(void *context) {
    Trial *t = context;
    Arena *arena = &t->arena;
    const Graph *graph = graph_parse(arena, (char *)t->input.data, t->input.len).graph;
    const char *before = checked_text(arena, graph);
    if (strcmp(before, checked_text(arena, UNPACK(arena, graph, wire_pack(arena, &graph->base)))) !=
        0)
        abort();
}

static void read_artifact(void *context) {
    Trial *t = context;
    Text text = text_new(&t->arena);
    const Artifact *artifact = UNPACK(&t->arena, artifact, t->input);
    plan_validate(&t->arena, artifact);
    plan_print(&text, artifact);
}

/* Anybody can compute a checksum, so each entry is given a right one. */
static void read_bundle(void *context) {
    Trial *t = context;
    if (!(t->file = fmemopen(t->input.data, t->input.len, "r")))
        return;
    bundle_read_start(&t->arena, t->file);
    for (Bytes sealed; (sealed = bundle_read(&t->arena, t->file)).len;) {
        if (sealed.len >= SEAL_BYTES)
            crypto_generichash(sealed.data, SEAL_BYTES, sealed.data + SEAL_BYTES,
                               sealed.len - SEAL_BYTES, NULL, 0);
        CacheEntry entry = record_open(&t->arena, sealed, NULL);
        record_seal(&t->arena, &entry, NULL);
    }
}

#ifdef WITH_COMPILER
static void compile_text(void *context) {
    Trial *t = context;
    Options options = GCD__OPTIONS__INIT;
    options.target = "sm_90";
    options.hosted = t->input.len % 2 == 0;
    const Graph *graph = graph_parse(&t->arena, (char *)t->input.data, t->input.len).graph;
    graph_validate(&t->arena, graph);
    compile(&t->arena, graph, &options);
}
#endif

static const struct {
    const char *name;
    void (*read)(void *trial);
} readers[] = {
    {"frame", read_frame},       {"graph", read_graph},   {"text", read_text},
    {"artifact", read_artifact}, {"bundle", read_bundle},
#ifdef WITH_COMPILER
    {"compiler", compile_text},
#endif
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *name = getenv("FUZZ_READER");
    size_t i = 0;
    while (!name || strcmp(readers[i].name, name) != 0)
        if (++i == COUNT_OF(readers))
            abort();
    Trial trial = {{.limit = 64 << 20}, {size, (uint8_t *)data}};
    Error ignored;
    arena_try(&trial.arena, readers[i].read, &trial, &ignored);
    if (trial.file)
        fclose(trial.file);
    arena_free(&trial.arena);
    return 0;
}
