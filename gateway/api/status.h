/* The routes that tell whether the server can serve, and what. Event loop only. */
#pragma once

#include "gateway/api/call.h"

void status_health(struct exchange *exchange, struct calls *calls, const struct caller *caller);
void status_models(struct exchange *exchange, struct calls *calls, const struct caller *caller);
void status_model(struct exchange *exchange, struct calls *calls, const struct caller *caller);
