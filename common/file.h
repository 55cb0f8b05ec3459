/* Files: mapped, read as text or as JSON, and written. Errors name the path, where one is given. */
#pragma once

#include <jansson.h>
#include <sys/stat.h>

#include "common/buffer.h"
#include "common/error.h"

struct mapping {
    const uint8_t *bytes;
    size_t length;
    struct stat status; /* as it was mapped */
    bool given_away;    /* whoever has a copy unmaps it */
};

bool file_exists(const char *path);
/* Both are false when the system cannot tell. */
bool file_is_missing(const char *path);

bool file_map(struct mapping *mapping, const char *path, struct error *error);
void file_unmap(struct mapping *mapping);

/* Appends the file as an editor shows it: no byte-order mark, and LF for each CRLF. A NUL
 * refuses it at once, so UTF-16 is named, and a model that was given by mistake is not read. */
bool file_read_text(struct buffer *text, const char *path, struct error *error);
/* The file must hold an object. The caller owns the result. */
json_t *file_read_json(const char *path, struct error *error);

/* Writes all of the bytes. The error has only the system's reason. */
bool file_write_at(int fd, uint64_t offset, const void *bytes, size_t length, struct error *error);
