/* The tokens of the text form. A line break inside brackets is white space. */
#pragma once

#include <stdint.h>

#include "common/arena.h"

typedef enum {
    TOKEN_END,
    TOKEN_NEWLINE,
    TOKEN_NAME,
    TOKEN_VALUE, /* %name */
    TOKEN_INTEGER,
    TOKEN_REAL,
    TOKEN_STRING,
    TOKEN_MARK, /* punctuation */
} TokenKind;

typedef struct {
    TokenKind kind;
    char *text; /* as written, except that a string has lost its quotes */
    int line;
} Token;

typedef struct {
    Arena *arena;
    const char *at, *end;
    int line, depth;
    Token token; /* the next one to be taken */
} Lexer;

Lexer lexer_new(Arena *arena, const char *text, size_t length);
Token lexer_take(Lexer *lexer);
/* Whether the next token is this name or mark. */
bool lexer_sees(const Lexer *lexer, const char *text);
bool lexer_accept(Lexer *lexer, const char *text);
void lexer_expect(Lexer *lexer, const char *text);
Token lexer_expect_kind(Lexer *lexer, TokenKind kind, const char *description);

noreturn void lexer_fail(const Lexer *lexer, const char *format, ...) PRINTF_LIKE(2, 3);
noreturn void lexer_fail_expecting(const Lexer *lexer, const char *description);
