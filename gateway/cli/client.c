#include "gateway/cli/client.h"

#include <curl/curl.h>
#include <fnmatch.h>
#include <sodium.h>
#include <stdlib.h>

#include "gateway/http/keys.h"

enum { CONNECT_TIMEOUT_S = 10, MAX_ANSWER_BYTES = GIB };

struct client {
    CURL *curl;
    struct curl_slist *headers;
    struct buffer url;
    struct buffer key;
    char *body;
    struct buffer answer;
};

static size_t on_answer(char *bytes, size_t one UNUSED, size_t length, void *context)
{
    struct buffer *answer = context;
    buffer_append(answer, bytes, length);
    return answer->failed || answer->length > MAX_ANSWER_BYTES ? 0 : length;
}

static bool use_key(struct client *client, const struct settings *settings, struct error *error)
{
    if (settings->api_key_file) {
        if (!keys_read_admin(&client->key, settings->api_key_file, error))
            return error_context(error, "--api-key-file");
    } else if (!settings->api_key) {
        return true;
    } else if (fnmatch("*[![:graph:]]*", settings->api_key, 0) == 0) {
        return error_input(error, "DOGEAR_API_KEY must hold one key and nothing else");
    }
    const char *key = settings->api_key_file ? client->key.bytes : settings->api_key;
    curl_easy_setopt(client->curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    return curl_easy_setopt(client->curl, CURLOPT_XOAUTH2_BEARER, key) == CURLE_OK ||
           error_no_memory(error);
}

/* People paste the base URL that they give to other clients. */
static bool use_url(struct client *client, const char *base, const char *path, struct error *error)
{
    size_t length = strlen(base);
    while (length > 0 && base[length - 1] == '/')
        length--;
    if (length > strlen("/v1") && memcmp(base + length - strlen("/v1"), "/v1", strlen("/v1")) == 0)
        length -= strlen("/v1");
    buffer_format(&client->url, "%.*s%s", (int)length, base, path);
    return (!client->url.failed &&
            curl_easy_setopt(client->curl, CURLOPT_URL, client->url.bytes) == CURLE_OK) ||
           error_no_memory(error);
}

static bool use_body(struct client *client, const json_t *body, struct error *error)
{
    client->body = json_dumps(body, JSON_COMPACT);
    client->headers = curl_slist_append(NULL, "Content-Type: application/json");
    curl_easy_setopt(client->curl, CURLOPT_POSTFIELDS, client->body);
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, client->headers);
    return (client->body && client->headers) || error_no_memory(error);
}

static json_t *perform(struct client *client, struct error *error)
{
    CURL *curl = client->curl;
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "dogear/" DOGEAR_VERSION);
    curl_easy_setopt(curl, CURLOPT_PROXY,
                     ""); /* one that is set for downloads must not get the key */
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_answer);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &client->answer);
    CURLcode result = curl_easy_perform(curl);
    if (result != CURLE_OK) {
        error_system(error, "no answer from %s: %s; see --url", client->url.bytes,
                     curl_easy_strerror(result));
        return NULL;
    }

    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    json_t *answer = json_loadb(client->answer.bytes, client->answer.length, JSON_ALLOW_NUL, NULL);
    if (status == 200 && json_is_object(answer))
        return answer;
    const char *message =
        json_string_value(json_object_get(json_object_get(answer, "error"), "message"));
    if (!message)
        error_input(error, "%s did not answer as dogear does (HTTP %ld)", client->url.bytes,
                    status);
    else if (status == 401)
        error_input(error, "the server needs an admin key: see --api-key-file, or DOGEAR_API_KEY");
    else
        error_format(error, status < 500 ? ERROR_INPUT : ERROR_SYSTEM, "%s", message);
    json_decref(answer);
    return NULL;
}

json_t *client_ask(const struct settings *settings, const char *path, const json_t *body,
                   struct error *error)
{
    struct client client = {0};
    if (sodium_init() < 0 || !(client.curl = curl_easy_init())) {
        error_system(error, "cannot start libsodium or libcurl");
        return NULL;
    }
    json_t *answer = NULL;
    if (use_url(&client, settings->url, path, error) && use_key(&client, settings, error) &&
        (!body || use_body(&client, body, error)))
        answer = perform(&client, error);

    curl_easy_cleanup(client.curl);
    curl_slist_free_all(client.headers);
    buffer_free(&client.url);
    buffer_free(&client.key);
    free(client.body);
    buffer_free(&client.answer);
    return answer;
}
