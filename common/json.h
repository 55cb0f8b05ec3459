/* Between jansson's values and ours. */
#pragma once

#include <jansson.h>

#include "common/text.h"

/* Borrowed. Absent unless the value is a string. */
static inline struct text text_from_json(const json_t *value)
{
    return (struct text){json_string_value(value), json_string_length(value)};
}
