/* One request to a running gateway, for the commands that manage it. Blocks. */
#pragma once

#include <jansson.h>

#include "common/settings.h"

/* POSTs `body`, or GETs if it is NULL. A refusal becomes an error in the gateway's own words. The
 * caller owns the result, which is an object. */
json_t *client_ask(const struct settings *settings, const char *path, const json_t *body,
                   struct error *error);
