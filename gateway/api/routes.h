/* The table of routes: docs/api.md. */
#pragma once

#include "gateway/api/errand.h"

enum audience {
    FOR_USERS,
    FOR_ADMINS,
    FOR_ANYONE,
    FOR_SCRAPERS, /* users, or with --public-metrics anyone */
};

/* On the event loop. Ends the exchange, or watches it and ends it later. */
typedef void route_handler(struct exchange *exchange, struct calls *calls,
                           const struct caller *caller);

/* One method on one path. A route with none of the last three generates in its dialect; otherwise
 * the dialect only words failures. */
struct route {
    enum evhttp_cmd_type method; /* GET takes HEAD too */
    const char *pattern;         /* for fnmatch */
    const struct dialect *dialect;
    enum audience audience;
    call_function *function;
    errand_function *errand;
    route_handler *handler;
};

/* The first match wins. Ends with a row that has no pattern. */
extern const struct route ROUTES[];
