/* API keys and their file: docs/access.md. Only digests are kept, and no message quotes a line. */
#pragma once

#include "common/buffer.h"
#include "common/error.h"
#include "gateway/http/caller.h"

/* Starts zeroed, which is with no keys. */
struct keys {
    struct api_key *items;
    size_t count;
    size_t capacity;
};

/* The file must hold a key. Replaces `keys`, or fails and leaves them as they were. */
bool keys_load(struct keys *keys, const char *path, struct error *error);
void keys_free(struct keys *keys);

/* For a client on this machine: appends the file's first key, or its first admin's. */
bool keys_read_first(struct buffer *secret, const char *path, bool admin, struct error *error);

/* NULL for an unknown key. Its time tells nothing of how near a guess was. */
const struct caller *keys_find(const struct keys *keys, struct text key);
