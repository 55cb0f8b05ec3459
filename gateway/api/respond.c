#include "gateway/api/respond.h"

#include "common/log.h"

#define JSON_TYPE "application/json"

static void reply(struct exchange *exchange, int status, const char *content_type,
                  struct buffer *body)
{
    if (body->failed)
        status = HTTP_SERVUNAVAIL;
    if (status == HTTP_SERVUNAVAIL || status == STATUS_TOO_MANY || status == STATUS_OVERLOADED)
        exchange_add_header(exchange, "Retry-After", "1");
    exchange_reply(exchange, status, body->failed ? NULL : content_type, buffer_text(body));
    buffer_free(body);
}

void respond_with(struct exchange *exchange, const char *content_type, struct buffer *body)
{
    reply(exchange, HTTP_OK, content_type, body);
}

void respond_json(struct exchange *exchange, struct buffer *body)
{
    reply(exchange, HTTP_OK, JSON_TYPE, body);
}

void respond_failure(struct exchange *exchange, const struct failure *failure)
{
    respond_failure_in(exchange, &OPENAI_CHAT, failure);
}

void respond_failure_in(struct exchange *exchange, const struct dialect *dialect,
                        const struct failure *failure)
{
    struct buffer body = {0};
    int status = dialect->write_failure(&body, failure);
    if (failure->kind == FAILURE_BAD_KEY)
        exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    /* The message may quote the client's text, so it stays out of the log. */
    log_request(exchange_id(exchange), LOG_LEVEL_DEBUG, "refused with status %d", status);
    reply(exchange, status, JSON_TYPE, &body);
}

void respond_no_memory(struct exchange *exchange)
{
    struct failure failure;
    failure_no_memory(&failure);
    respond_failure(exchange, &failure);
}
