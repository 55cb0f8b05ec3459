#include "common/json.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>

static bool has_long_real(const json_t *value)
{
    if (json_is_real(value)) {
        char text[32];
        snprintf(text, sizeof text, "%.*g", DBL_DIG, json_real_value(value));
        return strtod(text, NULL) != json_real_value(value);
    }
    for (size_t i = 0; i < json_array_size(value); i++) {
        if (has_long_real(json_array_get(value, i)))
            return true;
    }
    const char *key;
    const json_t *member;
    json_object_foreach ((json_t *)value, key, member) {
        if (has_long_real(member))
            return true;
    }
    return false;
}

size_t precision_for_json(const json_t *value)
{
    return JSON_REAL_PRECISION(has_long_real(value) ? DBL_DECIMAL_DIG : DBL_DIG);
}
