#include "common/cli.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "build_info.h"

void cli_misuse(const Usage *usage, const char *format, ...) {
    va_list args;
    va_start(args, format);
    fprintf(stderr, "%s: ", usage->program);
    vfprintf(stderr, format, args);
    va_end(args);
    fprintf(stderr, "\nTry '%s --help'.\n", usage->program);
    exit(2);
}

static void print_help(const Usage *usage) {
    printf("%s  --help, --version\n", usage->help);
    if (usage->environment)
        printf("\nEnvironment:\n%s", usage->environment);
    printf("\nExit status:\n  0 on success, 1 on a failure, and 2 on a misuse.\n");
}

int cli_next(const Usage *usage, int argc, char **argv, const struct option *options) {
    opterr = 0;
    int flag = getopt_long(argc, argv, ":h", options, NULL);
    if (flag == '?' || flag == ':')
        cli_misuse(usage, flag == '?' ? "unknown option '%s'" : "option '%s' needs a value",
                   argv[optind - 1]);
    if (flag == 'h')
        print_help(usage);
    else if (flag == 'V')
        printf("%s %s (build %s)\n", usage->program, GCD_VERSION, GCD_BUILD);
    else
        return flag;
    Error error;
    exit(cli_flush(&error) ? EXIT_SUCCESS : cli_fail(usage, error.message));
}

int64_t cli_integer(const Usage *usage, const char *flag, const char *text, int64_t min,
                    int64_t max) {
    char *end;
    errno = 0;
    int64_t value = strtoll(text, &end, 10);
    if (errno || end == text || *end || value < min || value > max)
        cli_misuse(usage, "%s takes an integer from %" PRId64 " to %" PRId64 ", not '%s'", flag,
                   min, max, text);
    return value;
}

bool cli_flush(Error *error) {
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           error_set(error, ERROR_SYSTEM, "cannot write the output: %s", strerror(errno));
}

int cli_fail(const Usage *usage, const char *message) {
    fprintf(stderr, "%s: %s\n", usage->program, message);
    return EXIT_FAILURE;
}
