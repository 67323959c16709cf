#include "client/lib/run/replay/tokens.h"

#include <string.h>

/* An op's first token is its rows' statistics. The others are the seed and the offset of its
 * dropout, which hold nothing if it has none. */
static void learn(Arena *arena, const Executor *e, const Token ***tokens, View **views,
                  size_t count) {
    bool has_dropout = plan_library_draws(e->step->library);
    for (size_t i = 0, seen = 0; i < count; i++) {
        uint32_t buffer = views[i]->buffer;
        if (views[i]->type)
            continue;
        if (!*tokens)
            *tokens = NEW_ARRAY(arena, const Token *, e->fit.plan->n_buffers);
        bool is_seed = seen++ > 0;
        if ((*tokens)[buffer])
            continue;
        Token *token = NEW(arena, Token);
        void *data;
        if (!e->host->inspect_token(e->host, e->buffers[buffer].handle, token, &data))
            continue;
        if (is_seed && !has_dropout)
            token->bytes = 0;
        (*tokens)[buffer] = token;
    }
}

void tokens_learn(Arena *arena, const Executor *e, const Token ***tokens) {
    const Gcd__Library *op = e->step->library;
    learn(arena, e, tokens, op->operands, op->n_operands);
    learn(arena, e, tokens, op->results, op->n_results);
}

static bool are_on_device(const Token *const *tokens, View **views, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const Token *token = tokens ? tokens[views[i]->buffer] : NULL;
        if (!views[i]->type && (!token || (token->bytes && !token->is_on_device)))
            return false;
    }
    return true;
}

bool tokens_can_be_captured(const Token *const *tokens, const Gcd__Library *op) {
    return are_on_device(tokens, op->operands, op->n_operands) &&
           are_on_device(tokens, op->results, op->n_results);
}

bool tokens_locate(Executor *e, uint32_t buffer, const Token *learnt) {
    Memory *memory = &e->buffers[buffer];
    Token seen = {0};
    memory->data = NULL;
    return !learnt->bytes ||
           (e->host->inspect_token(e->host, memory->handle, &seen, &memory->data) &&
            seen.is_on_device && seen.dtype == learnt->dtype && seen.rank == learnt->rank &&
            !memcmp(seen.sizes, learnt->sizes, sizeof seen.sizes) &&
            !memcmp(seen.strides, learnt->strides, sizeof seen.strides));
}
