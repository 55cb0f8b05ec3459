/* Text from a model, a client or a file, made safe for a terminal or a log. */
#pragma once

#include "common/base.h"

enum printable_form {
    PRINTABLE_LINE,
    PRINTABLE_PROSE, /* keeps newlines and tabs, and drops carriage returns */
};

/* Puts '?' for each control character, C1's too, and each byte that is not UTF-8. Works in place,
 * and returns the new length. */
size_t printable_make(char *bytes, size_t length, enum printable_form form);
