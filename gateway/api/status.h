/* The routes that report on the server. Each ends its exchange at once. Event loop only. */
#pragma once

#include "gateway/api/call.h"

void status_health(struct exchange *exchange, struct calls *calls, const struct caller *caller);
void status_models(struct exchange *exchange, struct calls *calls, const struct caller *caller);
/* For any name: the one model answers to all. */
void status_model(struct exchange *exchange, struct calls *calls, const struct caller *caller);
void status_metrics(struct exchange *exchange, struct calls *calls, const struct caller *caller);
