/* Printing a server's answer for people. All that the server said is made printable first. */
#pragma once

#include <jansson.h>

#include "common/error.h"

/* A short value, spelt. Longer text is cut off. */
struct cell {
    char text[1024];
};

/* Each of these gives "-" for a value that is absent or null. */
struct cell output_string(const json_t *string);
struct cell output_number(const json_t *integer);
struct cell output_percent(const json_t *share);
struct cell output_bytes(const json_t *integer);
struct cell output_time(const json_t *unix_seconds);
/* With commas between them, and "..." for those that do not fit. Empty if there are none. */
struct cell output_strings(const json_t *strings);
/* As options take sizes. */
struct cell output_size(long long bytes);

struct column {
    const char *heading;
    const char *key;
    struct cell (*spell)(const json_t *value);
    enum { ON_LEFT, ON_RIGHT } side;
};

/* The headings, and a line for each object in `rows`. */
void output_table(const struct column *columns, size_t column_count, const json_t *rows);
void output_json(const json_t *answer);
/* Whether all has reached standard output. */
bool output_flush(struct error *error);
