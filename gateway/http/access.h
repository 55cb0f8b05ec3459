/* Who may use the server.
 *
 * With API keys, the key alone decides, so any web page that has one may call. With none, being
 * able to connect is the only credential, and a browser must not lend it to a foreign page. */
#pragma once

#include "common/error.h"
#include "gateway/http/exchange.h"

/* Starts zeroed, which is with no keys. */
struct access {
    struct key_digest *keys;
    size_t key_count;
    size_t key_capacity;
    bool loopback; /* only this machine can connect */
};

enum access_verdict {
    ACCESS_GRANTED,
    ACCESS_BAD_KEY,
    ACCESS_FOREIGN_ORIGIN,
    ACCESS_FOREIGN_HOST,
};

/* One key a line; blank lines and lines that open with '#' are skipped. It must hold a key. */
bool access_load_keys(struct access *access, const char *path, struct error *error);
void access_free(struct access *access);

/* Adds the CORS headers that the reply is due. A preflight carries no key, and needs none. */
enum access_verdict access_check(const struct access *access, struct exchange *exchange);
