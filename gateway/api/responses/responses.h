/* OpenAI's Responses dialect, and the routes of its stored responses: docs/responses.md. */
#pragma once

#include "gateway/api/errand.h"

extern const struct dialect OPENAI_RESPONSES;

call_function responses_count_tokens;

errand_function responses_get;
errand_function responses_list_input;
errand_function responses_delete;
