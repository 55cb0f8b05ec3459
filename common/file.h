/* Whole files: mapped, read as text, or parsed as JSON. Errors name the path. */
#pragma once

#include <jansson.h>

#include "common/buffer.h"
#include "common/error.h"

struct mapping {
    const uint8_t *bytes;
    size_t length;
};

bool file_exists(const char *path);

bool file_map(struct mapping *mapping, const char *path, struct error *error);
void file_unmap(struct mapping *mapping);

/* Appends the file as an editor shows it: no byte-order mark, and LF for each CRLF. */
bool file_read_text(struct buffer *text, const char *path, struct error *error);
/* The file must hold an object. The caller owns the result. */
json_t *file_read_json(const char *path, struct error *error);
