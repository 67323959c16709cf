#include "common/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

#include "common/printable.h"

static const char *const level_names[] = {"error", "warning", "info", "debug"};
static bool stamped;

void log_add_stamps(void) {
    stamped = true;
}

static LogLevel threshold(void) {
    const char *setting = getenv("GCD_LOG");
    for (LogLevel level = LOG_ERROR; setting && level <= LOG_DEBUG; level++)
        if (!strcasecmp(setting, level_names[level]))
            return level;
    return LOG_WARNING;
}

void log_line(LogLevel level, const char *format, ...) {
    if (level > threshold())
        return;
    char message[4096], when[32] = "";
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    make_printable(message);
    struct tm now;
    if (stamped && gmtime_r(&(time_t){time(NULL)}, &now) &&
        strftime(when, sizeof when, "%Y-%m-%dT%H:%M:%SZ", &now))
        fprintf(stderr, "%s gcdd[%d]: %s: %s\n", when, getpid(), level_names[level], message);
    else
        fprintf(stderr, "gcd: %s: %s\n", level_names[level], message);
}

double log_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
