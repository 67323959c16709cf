#include "common/text.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

Text text_new(Arena *arena) {
    enum { FIRST_CAPACITY = 64 };
    return (Text){arena, arena_alloc(arena, FIRST_CAPACITY, 1), 0, FIRST_CAPACITY};
}

static void reserve(Text *text, size_t more) {
    if (text->length + more < text->capacity)
        return;
    size_t capacity = 2 * (text->length + more);
    text->data = memcpy(arena_alloc(text->arena, capacity, 1), text->data, text->length);
    text->capacity = capacity;
}

void text_add_list(Text *text, const char *format, va_list args) {
    va_list again;
    va_copy(again, args);
    size_t room = text->capacity - text->length;
    size_t length = (size_t)vsnprintf(text->data + text->length, room, format, again);
    va_end(again);
    if (length >= room) {
        reserve(text, length);
        vsnprintf(text->data + text->length, length + 1, format, args);
    }
    text->length += length;
}

void text_add(Text *text, const char *format, ...) {
    va_list args;
    va_start(args, format);
    text_add_list(text, format, args);
    va_end(args);
}

void text_put(Text *text, const char *string) {
    size_t length = strlen(string);
    reserve(text, length);
    memcpy(text->data + text->length, string, length + 1);
    text->length += length;
}

void text_separate(Text *text, size_t position) {
    if (position)
        text_put(text, ", ");
}

static locale_t enter_c_locale(void) {
    return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

static void leave_c_locale(locale_t previous) {
    locale_t c_locale = uselocale(previous);
    if (c_locale != previous)
        freelocale(c_locale);
}

void text_add_real(Text *text, double value) {
    if (!isfinite(value)) {
        text_put(text, isnan(value) ? "nan" : value < 0 ? "-inf" : "inf");
        return;
    }
    char digits[32];
    locale_t previous = enter_c_locale();
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value)
            break;
    }
    leave_c_locale(previous);
    text_add(text, "%s%s", digits, strpbrk(digits, ".e") ? "" : ".0");
}

double text_read_real(const char *digits, char **end) {
    locale_t previous = enter_c_locale();
    double value = strtod(digits, end);
    leave_c_locale(previous);
    return value;
}
