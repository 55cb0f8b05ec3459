/* The listening socket, which turns each complete request into an exchange. Event loop only. */
#pragma once

#include "common/error.h"
#include "gateway/http/exchange.h"

struct listener;

struct listener_options {
    const char *host;
    uint32_t port; /* 0 lets the system pick one */
    const struct http_limits *limits;
    void (*handle)(void *context, struct exchange *exchange); /* must end or watch the exchange */
    void *context;
};

struct listener *listener_open(struct event_base *base, const struct listener_options *options,
                               struct error *error);
/* Closes every connection too, so the watchers of open exchanges are called. */
void listener_close(struct listener *listener);

/* Such as "http://127.0.0.1:8080", with the port that was bound. */
const char *listener_url(const struct listener *listener);
bool listener_is_loopback(const struct listener *listener);
