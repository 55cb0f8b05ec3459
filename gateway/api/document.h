/* A client's JSON, parsed within bounds. Any thread. */
#pragma once

#include <jansson.h>

#include "common/text.h"
#include "gateway/api/failure.h"

enum { DOCUMENT_MAX_DEPTH = 128, DOCUMENTS_MAX_BYTES = 192 * MIB };

/* Adds the memory that the result takes to `*held_bytes`, and fails if that would pass
 * DOCUMENTS_MAX_BYTES. What is left of a cut emoji reads as U+FFFD, and a huge number as the
 * nearest real: clients send both in good faith. The caller owns the result. */
json_t *document_parse(struct text source, size_t *held_bytes, struct failure *failure);
