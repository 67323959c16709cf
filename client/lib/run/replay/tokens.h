/* Tokens in CUDA graphs. A plan does not know their types, so they are learnt from its first call.
 * A recording can then treat each as it does any other buffer. */
#pragma once

#include "client/lib/run/executor.h"

/* Notes the tokens of the step that has just run. `tokens` is by buffer, and NULL until there is
 * one. It may fail `arena`, which gets them. */
void tokens_learn(Arena *arena, const Executor *e, const Token ***tokens);
/* Whether all that the step reads or writes through its tokens is known, and is on the device. */
bool tokens_can_be_captured(const Token *const *tokens, const Gcd__Library *op);
/* False if this call's token is not laid out as was learnt. Otherwise its buffer gets its address.
 */
bool tokens_locate(Executor *e, uint32_t buffer, const Token *learnt);
