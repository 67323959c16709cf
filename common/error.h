/* Errors are values: a code for programs, and a chain of causes for people. A message holds no
 * control characters, whatever it quotes. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>

#define PRINTF_LIKE(position, first) __attribute__((format(printf, position, first)))

/* The numbers are public: they travel in Failure.code and are gcd.h's gcd_status. */
typedef enum {
    ERROR_NONE = 0,
    ERROR_INVALID = 1,     /* the caller's input is wrong */
    ERROR_UNSUPPORTED = 2, /* the input is right, and gcd cannot do it */
    ERROR_MEMORY = 3,
    ERROR_DAEMON = 4, /* no daemon, or one that cannot be understood */
    ERROR_COMPILER = 5,
    ERROR_DEVICE = 6,
    ERROR_SYSTEM = 7,
    ERROR_INTERRUPTED, /* not public: only Python can interrupt a wait */
} ErrorCode;

enum { NO_CALL = -1 };

typedef struct {
    ErrorCode code;
    int call;           /* position of the graph's call at fault, or NO_CALL */
    char message[2048]; /* "outermost context: ...: root cause" */
} Error;

/* All three return false, so that a failing function can end with `return error_set(...)`. */
bool error_set(Error *error, ErrorCode code, const char *format, ...) PRINTF_LIKE(3, 4);
bool error_set_list(Error *error, ErrorCode code, const char *format, va_list args)
    PRINTF_LIKE(3, 0);
/* Puts context in front of the message. */
bool error_wrap(Error *error, const char *format, ...) PRINTF_LIKE(2, 3);
