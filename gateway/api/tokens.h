/* POST /tokenize and /detokenize, in the spellings of both vLLM and llama-server. Any thread. */
#pragma once

#include "gateway/api/value.h"

bool tokens_from_text(struct buffer *out, const struct value *body);
bool tokens_to_text(struct buffer *out, const struct value *body);
