/* Ends any exchange with a whole body or a refusal. Event loop only. */
#pragma once

#include "gateway/api/dialect.h"
#include "gateway/http/exchange.h"

/* These two take the body. If it has failed, the client is asked to come back. */
void respond_with(struct exchange *exchange, const char *content_type, struct buffer *body);
void respond_json(struct exchange *exchange, struct buffer *body);

/* A route that has no dialect words its failures as OpenAI does. */
void respond_failure(struct exchange *exchange, const struct failure *failure);
void respond_failure_in(struct exchange *exchange, const struct dialect *dialect,
                        const struct failure *failure);
void respond_no_memory(struct exchange *exchange);
