#include "daemon/server/parse.h"

#include <string.h>

#include "common/abilities.h"
#include "common/graph/graph.h"
#include "common/settings.h"
#include "daemon/cache/key.h"

static void check_hello(Arena *arena, const Gcd__Hello *hello) {
    if (!graph_is_word(hello->job) || strlen(hello->job) > MAX_JOB)
        arena_fail(arena, ERROR_INVALID, "a job's label is a word of up to %d characters", MAX_JOB);
}

static void check_compile(Arena *arena, const Gcd__Compile *compile, ParsedRequest *parsed) {
    Error error;
    if (!compile->graph || !compile->options)
        arena_fail(arena, ERROR_INVALID, "the request lacks its graph or its options");
    /* To pass over a field that a later client sets would be to compile another graph. */
    wire_require_known_fields(arena, &compile->base);
    if ((unsigned)compile->cache > GCD__COMPILE__CACHE__READ_ONLY)
        arena_fail(arena, ERROR_UNSUPPORTED, "the request has an unknown way to use the cache");
    if (compile->options->abilities & ~OWN_ABILITIES)
        arena_fail(arena, ERROR_UNSUPPORTED, "the request names an ability that this gcd lacks");
    graph_validate(arena, compile->graph);
    if (!graph_is_word(compile->options->target))
        arena_fail(arena, ERROR_INVALID, "the target's name is not a word");
    if (!(parsed->target = target_named(compile->options->target, &error)))
        arena_raise(arena, &error);
    parsed->text = key_request_text(arena, compile->graph, compile->options);
}

void parse_request(Arena *arena, Bytes frame, ParsedRequest *parsed) {
    const Request *request = parsed->request = UNPACK(arena, request, frame);
    if (request->kind_case == GCD__REQUEST__KIND_HELLO)
        check_hello(arena, request->hello);
    else if (wire_has_graph(request))
        check_compile(arena, request->compile, parsed);
}
