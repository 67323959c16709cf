#include "common/abilities.h"

_Static_assert(ABILITY_COUNT < 64, "they are the bits of one integer");

#define X(name, optional, essential) {#name, optional, essential},
static const struct { const char *name, *optional, *essential; } table[] = {ABILITIES(X){NULL}};
#undef X

const void *abilities_fit(Arena *arena, const ProtobufCMessage *message, Abilities abilities,
                          const char *peer) {
    for (Ability a = 0; table[a].name; a++) {
        const char *field;
        if (abilities_have(abilities, a))
            continue;
        wire_without(arena, message, table[a].essential, &field);
        if (field)
            arena_fail(arena, ERROR_UNSUPPORTED,
                       "%s is an earlier gcd, which lacks the ability %s that %s needs", peer,
                       table[a].name, field);
        message = wire_without(arena, message, table[a].optional, &field);
    }
    return message;
}

void abilities_print(Text *text, Abilities abilities) {
    for (Ability a = 0; table[a].name; a++)
        if (abilities_have(abilities, a))
            text_add(text, " %s", table[a].name);
}
