/* POST /tokenize and /detokenize, in the spellings of both vLLM and llama-server. Any thread. */
#pragma once

#include "gateway/api/param.h"

bool tokens_from_text(struct buffer *out, const struct param *body);
bool tokens_to_text(struct buffer *out, const struct param *body);
