#include "gateway/http/access.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "common/file.h"

/* Digests all have one length, so comparing them in constant time hides a key's length too. */
struct key_digest {
    unsigned char bytes[crypto_generichash_BYTES];
};

static struct key_digest digest_key(struct text key)
{
    while (key.length > 0 && isspace((unsigned char)key.bytes[key.length - 1]))
        key.length--;
    struct key_digest digest;
    crypto_generichash(digest.bytes, sizeof digest.bytes, (const unsigned char *)key.bytes,
                       key.length, NULL, 0);
    return digest;
}

static const char *skip_spaces(const char *string)
{
    return string + strspn(string, " \t\r");
}

static bool add_keys(struct access *access, char *lines, struct error *error)
{
    for (const char *line; (line = strsep(&lines, "\n"));) {
        line = skip_spaces(line);
        if (line[0] == '\0' || line[0] == '#')
            continue;
        if (!ARRAY_RESERVE(access->keys, access->key_capacity, access->key_count + 1))
            return error_no_memory(error);
        access->keys[access->key_count++] = digest_key(text_of(line));
    }
    return true;
}

bool access_load_keys(struct access *access, const char *path, struct error *error)
{
    struct buffer text = {0};
    bool loaded = file_read_text(&text, path, error);
    if (loaded && strlen(text.bytes) != text.length)
        loaded = error_input(error, "%s is not UTF-8 text", path);
    loaded = loaded && add_keys(access, text.bytes, error);
    buffer_free(&text);
    if (loaded && access->key_count == 0)
        return error_input(error, "%s holds no API key", path);
    return loaded;
}

void access_free(struct access *access)
{
    free(access->keys);
    *access = (struct access){0};
}

static bool knows_key(const struct access *access, const char *key)
{
    if (!key)
        return false;
    struct key_digest digest = digest_key(text_of(skip_spaces(key)));
    bool known = false;
    for (size_t i = 0; i < access->key_count; i++)
        known |= sodium_memcmp(digest.bytes, access->keys[i].bytes, sizeof digest.bytes) == 0;
    return known;
}

/* NULL unless `string` opens with `prefix`, in either case. */
static const char *after_prefix(const char *string, const char *prefix)
{
    size_t length = strlen(prefix);
    return string && strncasecmp(string, prefix, length) == 0 ? string + length : NULL;
}

static enum access_verdict check_key(const struct access *access, struct exchange *exchange)
{
    exchange_add_header(exchange, "Access-Control-Allow-Origin", "*");
    exchange_add_header(exchange, "Access-Control-Expose-Headers", "Retry-After");
    if (exchange_method(exchange) == EVHTTP_REQ_OPTIONS) {
        /* The wildcard does not cover Authorization. */
        exchange_add_header(exchange, "Access-Control-Allow-Headers", "Authorization, *");
        exchange_add_header(exchange, "Access-Control-Allow-Methods", "GET, POST");
        exchange_add_header(exchange, "Access-Control-Max-Age", "7200");
        return ACCESS_GRANTED;
    }
    const char *bearer = after_prefix(exchange_header(exchange, "Authorization"), "Bearer ");
    if (knows_key(access, bearer) || knows_key(access, exchange_header(exchange, "x-api-key")))
        return ACCESS_GRANTED;
    return ACCESS_BAD_KEY;
}

/* Whoever owns a DNS name can point it here, and so pass for the same origin. */
static bool needs_no_dns(const char *authority)
{
    bool bracketed = authority[0] == '[';
    const char *start = authority + bracketed;
    char name[INET6_ADDRSTRLEN + 1];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(start, bracketed ? "]" : ":"), start);

    struct in6_addr address;
    return strcasecmp(name, "localhost") == 0 ||
           inet_pton(bracketed ? AF_INET6 : AF_INET, name, &address) == 1;
}

static enum access_verdict check_origin(const struct access *access,
                                        const struct exchange *exchange)
{
    const char *host = exchange_header(exchange, "Host");
    const char *origin = exchange_header(exchange, "Origin");
    const char *origin_host = after_prefix(origin, "http://");
    if (origin && !(host && origin_host && strcasecmp(origin_host, host) == 0))
        return ACCESS_FOREIGN_ORIGIN;
    /* Programs on other machines use whatever name reaches us; a page's POST has an origin. */
    if (host && (origin || access->loopback) && !needs_no_dns(host))
        return ACCESS_FOREIGN_HOST;
    return ACCESS_GRANTED;
}

enum access_verdict access_check(const struct access *access, struct exchange *exchange)
{
    return access->key_count > 0 ? check_key(access, exchange) : check_origin(access, exchange);
}
