#include "gateway/api/failure.h"

#include <stdarg.h>
#include <stdio.h>

void failure_format(struct failure *failure, enum failure_kind kind, const char *field,
                    const char *format, ...)
{
    *failure = (struct failure){.kind = kind};
    size_t length = 0;
    if (field) {
        snprintf(failure->field, sizeof failure->field, "%s", field);
        length = (size_t)snprintf(failure->message, sizeof failure->message,
                                  "%.*s: ", (int)sizeof failure->field - 1, field);
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure->message + length, sizeof failure->message - length, format, arguments);
    va_end(arguments);
}

int failure_status(const struct failure *failure)
{
    static const int statuses[] = {
        [FAILURE_INVALID] = 400,       [FAILURE_OVERFLOW] = 400,
        [FAILURE_BAD_KEY] = 401,       [FAILURE_FORBIDDEN] = 403,
        [FAILURE_NO_ROUTE] = 404,      [FAILURE_NOT_FOUND] = 404,
        [FAILURE_UNKNOWN_MODEL] = 404, [FAILURE_UNKNOWN_RESPONSE] = 400,
        [FAILURE_WRONG_METHOD] = 405,  [FAILURE_TOO_LARGE] = 413,
        [FAILURE_TOO_MANY] = 429,      [FAILURE_INTERNAL] = 500,
        [FAILURE_UNAVAILABLE] = 503,
    };
    return statuses[failure->kind];
}
