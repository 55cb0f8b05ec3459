/* A borrowed run of bytes. Users' text may hold NUL, so it never travels as a C string. */
#pragma once

#include <string.h>

#include "common/base.h"

struct text {
    const char *bytes; /* NULL means absent, which differs from empty */
    size_t length;
};

static inline struct text text_of(const char *string)
{
    return (struct text){string, strlen(string)};
}

static inline bool text_equals(struct text a, struct text b)
{
    return a.length == b.length && (a.length == 0 || memcmp(a.bytes, b.bytes, a.length) == 0);
}

static inline bool text_is(struct text text, const char *string)
{
    return text_equals(text, text_of(string));
}
