#include "daemon/server/inquiry.h"

#include <string.h>

#include "common/graph.h"
#include "common/settings.h"
#include "daemon/cache/key.h"

static void check_hello(Arena *arena, const Gcd__Hello *hello) {
    if (!graph_is_word(hello->job) || strlen(hello->job) > MAX_JOB)
        arena_fail(arena, ERROR_INVALID, "a job's label is a word of up to %d characters", MAX_JOB);
}

static void check_compile(Arena *arena, const Gcd__Compile *compile, Inquiry *inquiry) {
    Error error;
    if (!compile->graph || !compile->options)
        arena_fail(arena, ERROR_INVALID, "the request lacks its graph or its options");
    /* To pass over a field that a later client sets would be to compile another graph. */
    wire_require_known_fields(arena, &compile->base);
    if ((unsigned)compile->cache > GCD__COMPILE__CACHE__READ_ONLY)
        arena_fail(arena, ERROR_UNSUPPORTED, "the request has an unknown way to use the cache");
    graph_validate(arena, compile->graph);
    if (!graph_is_word(compile->options->target))
        arena_fail(arena, ERROR_INVALID, "the target's name is not a word");
    if (!(inquiry->target = target_named(compile->options->target, &error)))
        arena_raise(arena, &error);
    inquiry->text = key_request_text(arena, compile->graph, compile->options);
}

void inquiry_read(Arena *arena, Bytes frame, Inquiry *inquiry) {
    const Request *request = inquiry->request = UNPACK(arena, request, frame);
    switch (request->kind_case) {
    case GCD__REQUEST__KIND_HELLO: check_hello(arena, request->hello); break;
    case GCD__REQUEST__KIND_COMPILE:
    case GCD__REQUEST__KIND_PLAN:
    case GCD__REQUEST__KIND_INSPECT:
    case GCD__REQUEST__KIND_DUMP: check_compile(arena, request->compile, inquiry); break;
    default: break;
    }
}
