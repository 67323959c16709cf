/* Lines on standard error. GCD_LOG names the least severe level that shows: error, warning (the
 * default), info or debug. */
#pragma once

#include "common/error.h"

typedef enum { LOG_ERROR, LOG_WARNING, LOG_INFO, LOG_DEBUG } LogLevel;

void log_line(LogLevel level, const char *format, ...) PRINTF_LIKE(2, 3);
/* From now on each line has the time and the process's id. Call it before any thread starts. */
void log_add_stamps(void);
/* Seconds on a clock that never goes back. */
double log_clock(void);
