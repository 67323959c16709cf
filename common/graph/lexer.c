#include "common/graph/lexer.h"

#include <string.h>

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

void lexer_fail(const Lexer *lexer, const char *format, ...) {
    Error error;
    va_list args;
    va_start(args, format);
    error_set_list(&error, ERROR_INVALID, format, args);
    va_end(args);
    error_wrap(&error, "line %d", lexer->token.line);
    arena_raise(lexer->arena, &error);
}

void lexer_fail_expecting(const Lexer *lexer, const char *description) {
    const Token *token = &lexer->token;
    if (token->kind == TOKEN_END || token->kind == TOKEN_NEWLINE)
        lexer_fail(lexer, "expected %s before the end of the %s", description,
                   token->kind == TOKEN_END ? "text" : "line");
    lexer_fail(lexer, "expected %s, found '%.40s'", description, token->text);
}

static bool skip(Lexer *lexer, const char *prefix) {
    size_t length = strlen(prefix);
    if (strncmp(lexer->at, prefix, length) != 0)
        return false;
    lexer->at += length;
    return true;
}

static bool skip_line_break(Lexer *lexer) {
    bool found = skip(lexer, "\r\n") || skip(lexer, "\n") || skip(lexer, "\r");
    lexer->line += found;
    return found;
}

static void skip_blanks(Lexer *lexer) {
    static const char byte_order_mark[] = "\xef\xbb\xbf", no_break_space[] = "\xc2\xa0";
    do {
        lexer->at += strspn(lexer->at, " \t\f");
        if (*lexer->at == '#')
            lexer->at += strcspn(lexer->at, "\r\n");
    } while (skip(lexer, byte_order_mark) || skip(lexer, no_break_space) ||
             (lexer->depth > 0 && skip_line_break(lexer)));
}

static bool is_one_of(char c, const char *set) {
    return c && strchr(set, c);
}

static TokenKind scan_number(Lexer *lexer) {
    const char *start = lexer->at, *at = start + strspn(start, DIGITS);
    const char *whole_end = at;
    if (*at == '.')
        at += 1 + strspn(at + 1, DIGITS);
    if (is_one_of(*at, "eE")) {
        const char *exponent = at + 1 + is_one_of(at[1], "+-");
        if (is_one_of(*exponent, DIGITS))
            at = exponent + strspn(exponent, DIGITS);
    }
    lexer->at = at;
    return at == whole_end ? TOKEN_INTEGER : TOKEN_REAL;
}

static TokenKind scan(Lexer *lexer) {
    char c = *lexer->at;
    if (lexer->at == lexer->end)
        return TOKEN_END;
    if (skip_line_break(lexer))
        return TOKEN_NEWLINE;
    if (is_one_of(c, DIGITS) || (c == '.' && is_one_of(lexer->at[1], DIGITS)))
        return scan_number(lexer);
    if (is_one_of(c, LETTERS) || (c == '%' && is_one_of(lexer->at[1], LETTERS DIGITS))) {
        lexer->at += 1 + strspn(lexer->at + 1, LETTERS DIGITS ".");
        return c == '%' ? TOKEN_VALUE : TOKEN_NAME;
    }
    if (c == '"') {
        lexer->at += 1 + strcspn(lexer->at + 1, "\"\r\n");
        if (!skip(lexer, "\""))
            lexer_fail(lexer, "a string is not closed");
        return TOKEN_STRING;
    }
    if (skip(lexer, "//"))
        return TOKEN_MARK;
    if (is_one_of(c, "()[]{},:=+-*%")) {
        lexer->depth += is_one_of(c, "([{") - is_one_of(c, ")]}");
        lexer->at++;
        return TOKEN_MARK;
    }
    if (c > ' ' && c <= '~')
        lexer_fail(lexer, "unexpected '%c'", c);
    lexer_fail(lexer, "unexpected byte 0x%02x; outside comments a graph is ASCII",
               (unsigned char)c);
}

Token lexer_take(Lexer *lexer) {
    Token taken = lexer->token;
    skip_blanks(lexer);
    const char *start = lexer->at;
    lexer->token.line = lexer->line;
    lexer->token.kind = scan(lexer);
    size_t quote = lexer->token.kind == TOKEN_STRING;
    lexer->token.text = arena_copy(lexer->arena, start + quote, lexer->at - start - 2 * quote);
    return taken;
}

Lexer lexer_new(Arena *arena, const char *text, size_t length) {
    const char *copy = arena_copy(arena, text, length);
    Lexer lexer = {.arena = arena, .at = copy, .end = copy + length, .line = 1, .token.line = 1};
    if (skip(&lexer, "\xff\xfe") || skip(&lexer, "\xfe\xff"))
        lexer_fail(&lexer, "the text is UTF-16; save it as UTF-8");
    lexer_take(&lexer);
    return lexer;
}

bool lexer_sees(const Lexer *lexer, const char *text) {
    TokenKind kind = lexer->token.kind;
    return (kind == TOKEN_NAME || kind == TOKEN_MARK) && !strcmp(lexer->token.text, text);
}

bool lexer_accept(Lexer *lexer, const char *text) {
    bool seen = lexer_sees(lexer, text);
    if (seen)
        lexer_take(lexer);
    return seen;
}

void lexer_expect(Lexer *lexer, const char *text) {
    if (!lexer_accept(lexer, text))
        lexer_fail_expecting(lexer, arena_format(lexer->arena, "'%s'", text));
}

Token lexer_expect_kind(Lexer *lexer, TokenKind kind, const char *description) {
    if (lexer->token.kind != kind)
        lexer_fail_expecting(lexer, description);
    return lexer_take(lexer);
}
