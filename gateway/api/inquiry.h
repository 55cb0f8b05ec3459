/* A request about the server itself, which passes through the lobby so that a gateway that has just
 * started does not answer from half of its workers. Event loop only. */
#pragma once

#include "gateway/api/call.h"

/* Ends the exchange, or watches it anew. */
typedef void inquiry_function(struct exchange *exchange, struct calls *calls,
                              const struct admission *admission);

/* Calls `answer` if the lobby grants the need, and otherwise refuses. Copies `model_name`. */
void inquiry_begin(struct exchange *exchange, struct calls *calls, enum need need,
                   struct text model_name, inquiry_function *answer);
