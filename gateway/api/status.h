/* The routes that report on the server. Each ends its exchange at once. Event loop only. */
#pragma once

#include "gateway/api/call.h"

void status_health(struct exchange *exchange, const struct calls *calls);
void status_models(struct exchange *exchange, const struct calls *calls);
/* For any name: the one model answers to all. */
void status_model(struct exchange *exchange, const struct calls *calls);
void status_metrics(struct exchange *exchange, const struct calls *calls);
