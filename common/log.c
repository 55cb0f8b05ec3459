#include "common/log.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static const char *log_source = "dogear";
static enum log_level log_lowest = LOG_LEVEL_INFO;

void log_start(const char *source, enum log_level lowest)
{
    log_source = source;
    log_lowest = lowest;
}

void log_write(enum log_level level, const char *format, ...)
{
    static const char *const labels[] = {"debug: ", "", "warning: ", "error: "};
    if (level < log_lowest)
        return;

    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    for (char *at = line; *at; at++) {
        if (iscntrl((unsigned char)*at))
            *at = '?';
    }
    fprintf(stderr, "%s: %s%s\n", log_source, labels[level], line);
}

void log_broken(const char *condition, const char *file, int line)
{
    log_error("broken invariant at %s:%d: %s", file, line, condition);
    abort();
}
