/* What the unit tests share: cmocka, and a fresh arena whose failure can be looked at. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/arena.h"

/* Runs body(arena). Returns the error's message, or "" if there was none. */
static inline const char *in_arena(void (*body)(void *arena)) {
    static Error error;
    Arena arena = {0};
    bool done = arena_try(&arena, body, &arena, &error);
    arena_free(&arena);
    return done ? "" : error.message;
}

#define ARENA_TEST(name)                                                                           \
    static void name##_body(void *arena);                                                          \
    static void name(void **state) {                                                               \
        (void)state;                                                                               \
        assert_string_equal(in_arena(name##_body), "");                                            \
    }                                                                                              \
    static void name##_body(void *arena)
