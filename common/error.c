#include "common/error.h"

#include <stdio.h>
#include <string.h>

#include "common/printable.h"

bool error_set_list(Error *error, ErrorCode code, const char *format, va_list args) {
    error->code = code;
    error->call = NO_CALL;
    vsnprintf(error->message, sizeof error->message, format, args);
    make_printable(error->message);
    return false;
}

bool error_set(Error *error, ErrorCode code, const char *format, ...) {
    va_list args;
    va_start(args, format);
    error_set_list(error, code, format, args);
    va_end(args);
    return false;
}

bool error_wrap(Error *error, const char *format, ...) {
    char context[sizeof error->message / 4];
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);

    size_t shift = strlen(make_printable(context)) + 2;
    memmove(error->message + shift, error->message, sizeof error->message - shift);
    memcpy(error->message, context, shift - 2);
    memcpy(error->message + shift - 2, ": ", 2);
    error->message[sizeof error->message - 1] = '\0';
    return false;
}
