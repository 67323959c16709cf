/* A string that grows in an arena. Numbers read and print the same in every locale. */
#pragma once

#include "common/arena.h"

typedef struct {
    Arena *arena;
    char *data; /* always terminated */
    size_t length, capacity;
} Text;

Text text_new(Arena *arena);
void text_add(Text *text, const char *format, ...) PRINTF_LIKE(2, 3);
void text_add_list(Text *text, const char *format, va_list args) PRINTF_LIKE(2, 0);
void text_put(Text *text, const char *string);
/* Puts ", " before every element of a list but the first. */
void text_separate(Text *text, size_t position);
/* Prints "nan", "inf", "-inf", or digits with a point or an exponent that read back exactly. */
void text_add_real(Text *text, double value);
/* As strtod() in the C locale. */
double text_read_real(const char *digits, char **end);
