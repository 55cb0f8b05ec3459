/* Printing a server's answer for people. All that the server said is made printable first. */
#pragma once

#include <jansson.h>

#include "common/error.h"
#include "common/text.h"

/* A short value, spelt. Longer text is cut off. */
struct cell {
    char text[256];
};

/* Each of these gives "-" for a value that is absent or null. */
struct cell output_string(const json_t *string);
struct cell output_number(const json_t *integer);
struct cell output_percent(const json_t *share);
struct cell output_bytes(const json_t *integer);
/* As options take sizes. */
struct cell output_size(long long bytes);

struct column {
    const char *heading;
    const char *key;
    struct cell (*spell)(const json_t *value);
};

/* One line for each object in `rows`. Strings keep to the left, and the rest to the right. */
void output_table(const struct column *columns, size_t column_count, const json_t *rows);
void output_json(const json_t *answer);
/* Whether all has reached standard output. */
bool output_flush(struct error *error);

/* 0 if it is absent. */
static inline long long member_count(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static inline struct text member_text(const json_t *object, const char *key)
{
    const json_t *string = json_object_get(object, key);
    return (struct text){json_string_value(string), json_string_length(string)};
}
