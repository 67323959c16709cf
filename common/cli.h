/* What the programs' command lines have in common. A misuse exits with status 2, a failure with 1.
 */
#pragma once

#include <getopt.h>
#include <stdint.h>
#include <stdnoreturn.h>

#include "common/error.h"

/* build-aux/man_page.py makes the man page of this text, and says what form it must have. */
typedef struct {
    const char *program;
    const char *help; /* it ends in the list of options, to which the standard ones are added */
    const char *environment; /* a list of the variables that it reads, or NULL */
} Usage;

/* Ends a table of options. */
#define CLI_STANDARD_OPTIONS                                                                       \
    {"help", no_argument, NULL, 'h'}, {"version", no_argument, NULL, 'V'}, {                       \
        0                                                                                          \
    }

/* As getopt_long(), but it answers --help and --version and any misuse itself. */
int cli_next(const Usage *usage, int argc, char **argv, const struct option *options);
noreturn void cli_misuse(const Usage *usage, const char *format, ...) PRINTF_LIKE(2, 3);
int64_t cli_integer(const Usage *usage, const char *flag, const char *text, int64_t min,
                    int64_t max);
/* Fails if any of the standard output could not be written. */
bool cli_flush(Error *error);
/* Prints the message, and returns the exit status. */
int cli_fail(const Usage *usage, const char *message);
