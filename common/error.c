#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/log.h"

void error_format(struct error *error, enum error_kind kind, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    error->kind = kind;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

void error_format_context(struct error *error, const char *format, ...)
{
    struct error cause = *error;
    char context[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    error_format(error, cause.kind, "%s: %s", context, cause.message);
}

int error_report(const struct error *error)
{
    log_error("%s", error->message);
    return error->kind == ERROR_INPUT ? EXIT_DO_NOT_RESTART : EXIT_FAILURE;
}
