#include "gateway/api/api.h"

#include <fnmatch.h>

#include "gateway/api/status.h"
#include "gateway/api/tokens.h"

/* One with a `report` takes GET and HEAD; the others take POST. */
struct route {
    const char *pattern;
    const struct dialect *dialect;
    call_function *function;
    void (*report)(struct exchange *exchange, const struct calls *calls);
    bool open_to_all;
};

static const struct route ROUTES[] = {
    {"/v1/chat/completions", .dialect = &OPENAI_CHAT},
    {"/v1/completions", .dialect = &OPENAI_TEXT},
    {"/tokenize", &OPENAI_CHAT, .function = tokens_from_text},
    {"/detokenize", &OPENAI_CHAT, .function = tokens_to_text},
    {"/v1/models", &OPENAI_CHAT, .report = status_models},
    {"/v1/models/?*", &OPENAI_CHAT, .report = status_model},
    {"/metrics", &OPENAI_CHAT, .report = status_metrics},
    {"/health", &OPENAI_CHAT, .report = status_health, .open_to_all = true},
};

static const struct route *find_route(const char *path)
{
    for (size_t i = 0; i < COUNT_OF(ROUTES); i++) {
        if (fnmatch(ROUTES[i].pattern, path, 0) == 0)
            return &ROUTES[i];
    }
    return NULL;
}

static bool check_access(struct exchange *exchange, const struct access *access,
                         struct failure *failure)
{
    switch (access_check(access, exchange)) {
    case ACCESS_GRANTED:
        return true;
    case ACCESS_BAD_KEY:
        return failure_set(failure, FAILURE_BAD_KEY, NULL,
                           "send a valid API key, as \"Authorization: Bearer KEY\" or x-api-key");
    case ACCESS_FOREIGN_ORIGIN:
        return failure_set(failure, FAILURE_FORBIDDEN, NULL,
                           "pages of another Origin may only call a server that has API keys "
                           "(--api-key-file)");
    case ACCESS_FOREIGN_HOST:
        break;
    }
    return failure_set(failure, FAILURE_FORBIDDEN, NULL,
                       "the Host must be localhost or an IP address, unless the server has API "
                       "keys (--api-key-file)");
}

static bool check_route(struct exchange *exchange, const struct route *route,
                        struct failure *failure)
{
    if (!route)
        return failure_set(failure, FAILURE_NO_ROUTE, NULL,
                           "there is no route %s; OpenAI clients need a base URL that ends in /v1",
                           exchange_path(exchange));
    unsigned methods = route->report ? EVHTTP_REQ_GET | EVHTTP_REQ_HEAD : EVHTTP_REQ_POST;
    if (exchange_method(exchange) & (methods | EVHTTP_REQ_OPTIONS))
        return true;
    const char *allowed = route->report ? "GET, HEAD" : "POST";
    exchange_add_header(exchange, "Allow", allowed);
    return failure_set(failure, FAILURE_WRONG_METHOD, NULL, "this route takes %s", allowed);
}

void api_handle(struct exchange *exchange, const struct access *access, struct calls *calls)
{
    const struct route *route = find_route(exchange_path(exchange));
    struct failure failure;
    bool granted = check_access(exchange, access, &failure) || (route && route->open_to_all);
    if (!granted || !check_route(exchange, route, &failure))
        call_refuse(exchange, route ? route->dialect : &OPENAI_CHAT, &failure);
    else if (exchange_method(exchange) == EVHTTP_REQ_OPTIONS)
        exchange_reply(exchange, HTTP_NOCONTENT, NULL, (struct text){0});
    else if (route->report)
        route->report(exchange, calls);
    else
        calls_begin(calls, exchange, route->dialect, route->function);
}
