/* The routes of OpenAI's Responses dialect that generate nothing: docs/responses.md. */
#pragma once

#include "gateway/api/errand.h"

call_function responses_count_tokens;

errand_function responses_get;
errand_function responses_list_input;
errand_function responses_delete;
