/* Characters in UTF-8 text. A byte that starts no character counts as one, of value -1. */
#pragma once

#include "common/buffer.h"

/* The character at `*at`, which is moved past it. */
int32_t unicode_next(struct text text, size_t *at);
/* The character before `*at`, which is moved to its start. */
int32_t unicode_previous(struct text text, size_t *at);
size_t unicode_count(struct text text);
bool unicode_is_valid(struct text text);

/* As Python's str.isspace. */
bool unicode_is_space(int32_t character);
/* Where the run of whitespace that starts at `at` ends. */
size_t unicode_skip_space(struct text text, size_t at);
/* Where the run of whitespace that ends at `at` starts. */
size_t unicode_skip_space_back(struct text text, size_t at);

/* Appends the NFC form of valid text, in n log n time whatever it holds. */
void unicode_append_nfc(struct buffer *normal, struct text text);
