#include "common/hub_client.h"

#include <fnmatch.h>
#include <strings.h>
#include <unistd.h>

#include "common/file.h"
#include "common/log.h"
#include "common/progress.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_PAGES = 100,
    MAX_JSON_BYTES = 64 * MIB,
    MAX_FRUITLESS_TRIES = 4,
    FIRST_PAUSE_MS = 250,
};

/* One request and its answer. The body goes to `fd` if there is a `progress`, else to `body`. */
struct exchange {
    struct buffer body;
    struct buffer next_query; /* of the listing's next page */
    struct progress *progress;
    int fd;
    size_t length; /* with what the file held before */
    size_t limit_bytes;
    bool unwritable;
    struct error write_error;
    CURLcode result;
};

/* Setting up */

static bool use_token(struct hub_client *client, const char *written, const char *source,
                      struct error *error)
{
    struct string_list words = {0};
    if (!string_list_split(&words, written, " \t\r\n", client->arena, error))
        return false;
    if (words.count == 0)
        return true;
    if (words.count > 1 || fnmatch("*[![:graph:]]*", words.items[0], 0) == 0)
        return error_input(error, "%s must hold one Hugging Face token and nothing else", source);

    /* libcurl keeps these credentials from any other host, port or scheme. */
    client->has_token = true;
    curl_easy_setopt(client->curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    return curl_easy_setopt(client->curl, CURLOPT_XOAUTH2_BEARER, words.items[0]) == CURLE_OK ||
           error_no_memory(error);
}

static bool find_token(struct hub_client *client, struct error *error)
{
    const struct hub_settings *settings = client->settings;
    if (settings->token)
        return use_token(client, settings->token, "HF_TOKEN", error);
    if (!settings->token_file || !file_exists(settings->token_file))
        return true;

    struct buffer text = {0};
    bool found = file_read_text(&text, settings->token_file, error) &&
                 use_token(client, text.bytes, settings->token_file, error);
    buffer_free(&text);
    return found;
}

static size_t on_header(char *bytes, UNUSED size_t one, size_t length, void *context)
{
    struct exchange *exchange = context;
    if (length < strlen("link:") || strncasecmp(bytes, "link:", strlen("link:")) != 0)
        return length;

    /* Only the query of <URL?QUERY>; rel="next" is kept, since a mirror may name another host. */
    const char *relation = memmem(bytes, length, "rel=\"next\"", strlen("rel=\"next\""));
    const char *end = relation ? memrchr(bytes, '>', (size_t)(relation - bytes)) : NULL;
    const char *query = end ? memrchr(bytes, '?', (size_t)(end - bytes)) : NULL;
    if (query) {
        buffer_truncate(&exchange->next_query, 0);
        buffer_append(&exchange->next_query, query, (size_t)(end - query));
    }
    return length;
}

static size_t on_body(char *bytes, UNUSED size_t one, size_t length, void *context)
{
    struct exchange *exchange = context;
    if (length > exchange->limit_bytes - exchange->length)
        return 0;
    if (!exchange->progress) {
        buffer_append(&exchange->body, bytes, length);
        exchange->length += length;
        return length;
    }

    exchange->unwritable =
        !file_write_at(exchange->fd, exchange->length, bytes, length, &exchange->write_error);
    if (exchange->unwritable)
        return 0;
    exchange->length += length;
    progress_update(exchange->progress, exchange->length);
    return length;
}

bool hub_client_open(struct hub_client *client, struct error *error)
{
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK || !(client->curl = curl_easy_init()))
        return error_system(error, "cannot start libcurl");

    CURL *curl = client->curl;
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "dogear/" DOGEAR_VERSION);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->problem);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)client->settings->timeout_s);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)client->settings->timeout_s);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    if (client->settings->ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, client->settings->ca_file);
    return find_token(client, error);
}

void hub_client_close(struct hub_client *client)
{
    if (client->curl) {
        curl_easy_cleanup(client->curl);
        curl_global_cleanup();
    }
    client->curl = NULL;
}

/* One request */

static bool explain_status(const struct hub_client *client, struct error *error)
{
    const char *endpoint = client->settings->endpoint;
    long status = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &status);
    switch (status) {
    case 401:
    case 403:
        /* The hub answers a stranger alike for a private repository and for a missing one. */
        return error_input(error, "%s refused it (HTTP %ld): check the name, and %s", endpoint,
                           status,
                           client->has_token ? "that your token is valid and may read it"
                                             : "set HF_TOKEN if it is private or gated");
    case 404:
        return error_input(error, "not found on %s (HTTP 404)", endpoint);
    default:
        return error_system(error, "%s answered HTTP %ld", endpoint, status);
    }
}

/* A NULL `url` stands for memory that ran out. */
static bool perform(struct hub_client *client, const char *url, struct exchange *exchange,
                    struct error *error)
{
    if (!url || curl_easy_setopt(client->curl, CURLOPT_URL, url) != CURLE_OK)
        return error_no_memory(error);
    curl_easy_setopt(client->curl, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(client->curl, CURLOPT_RESUME_FROM_LARGE, (curl_off_t)exchange->length);
    exchange->result = curl_easy_perform(client->curl);

    const char *endpoint = client->settings->endpoint;
    if (exchange->body.failed || exchange->next_query.failed)
        return error_no_memory(error);
    if (exchange->unwritable)
        return error_input(error, "%s: %s", client->settings->cache_dir,
                           exchange->write_error.message);
    switch (exchange->result) {
    case CURLE_OK:
        return true;
    case CURLE_HTTP_RETURNED_ERROR:
        return explain_status(client, error);
    case CURLE_WRITE_ERROR:
        return error_input(error, "%s sent more than %zu bytes", endpoint, exchange->limit_bytes);
    default:
        return error_system(error, "no answer from %s: %s", endpoint,
                            *client->problem ? client->problem
                                             : curl_easy_strerror(exchange->result));
    }
}

/* Listing */

static bool not_understood(const struct hub_client *client, struct error *error)
{
    return error_system(error, "%s does not answer as a Hugging Face hub does",
                        client->settings->endpoint);
}

/* Asks the repository's API for `topic`. `query` becomes that of the next page, or NULL. */
static json_t *get_json(struct hub_client *client, const char *topic, const char **query,
                        struct error *error)
{
    const char *url = arena_format(client->arena, "%s/api/models/%s/%s%s",
                                   client->settings->endpoint, client->repository, topic, *query);
    struct exchange exchange = {.limit_bytes = MAX_JSON_BYTES};
    json_t *json = NULL;
    *query = NULL;
    bool answered = perform(client, url, &exchange, error);
    if (answered && exchange.next_query.length > 0) {
        *query = arena_format(client->arena, "%s", exchange.next_query.bytes);
        answered = *query || error_no_memory(error);
    }
    if (answered && !(json = json_loads(buffer_text(&exchange.body).bytes, 0, NULL)))
        not_understood(client, error);
    buffer_free(&exchange.body);
    buffer_free(&exchange.next_query);
    return json;
}

static bool find_commit(struct hub_client *client, struct hub_listing *listing, struct error *error)
{
    const char *query = "";
    json_t *revision = get_json(client, "revision/main", &query, error);
    if (!revision)
        return false;
    const char *commit = json_string_value(json_object_get(revision, "sha"));
    bool found = hub_is_hex(commit, HUB_SHA1_DIGITS) || not_understood(client, error);
    if (found && !(listing->commit = arena_copy(client->arena, commit, HUB_SHA1_DIGITS)))
        found = error_no_memory(error);
    json_decref(revision);
    return found;
}

static bool add_entry(struct hub_client *client, struct hub_listing *listing, json_t *entry,
                      struct error *error)
{
    const char *type = json_string_value(json_object_get(entry, "type"));
    if (!type || strcmp(type, "file") != 0)
        return true;

    const char *path = json_string_value(json_object_get(entry, "path"));
    json_t *large = json_object_get(entry, "lfs");
    const char *digest;
    json_int_t bytes;
    if (json_unpack(json_is_object(large) ? large : entry, "{s:s,s:I}", "oid", &digest, "size",
                    &bytes) != 0 ||
        !path || bytes < 0)
        return not_understood(client, error);
    if (fnmatch("@(/*|*//*|?(*/).?(.)?(/*))", path, FNM_EXTMATCH) == 0)
        return error_input(error, "the repository lists a file outside itself: %s", path);

    struct hub_file file = {
        .path = arena_format(client->arena, "%s", path),
        .digest = arena_format(client->arena, "%s", digest),
        .bytes = (size_t)bytes,
    };
    if (!file.path || !file.digest ||
        !ARRAY_RESERVE(listing->files, listing->capacity, listing->count + 1))
        return error_no_memory(error);
    listing->files[listing->count++] = file;
    return true;
}

bool hub_client_list(struct hub_client *client, struct hub_listing *listing, struct error *error)
{
    if (!find_commit(client, listing, error))
        return false;

    char topic[sizeof "tree/" + HUB_SHA1_DIGITS];
    snprintf(topic, sizeof topic, "tree/%s", listing->commit);
    const char *query = "?recursive=true";
    for (int page = 0; query; page++) {
        if (page == MAX_PAGES)
            return error_input(error, "the repository has too many files");
        json_t *entries = get_json(client, topic, &query, error);
        bool added = entries && (json_is_array(entries) || not_understood(client, error));
        for (size_t i = 0; added && i < json_array_size(entries); i++)
            added = add_entry(client, listing, json_array_get(entries, i), error);
        json_decref(entries);
        if (!added)
            return false;
    }
    return true;
}

/* Downloading */

static const char *file_url(struct hub_client *client, const char *commit, const char *path)
{
    char *rest = arena_format(client->arena, "%s", path);
    const char *url = rest ? arena_format(client->arena, "%s/%s/resolve/%s",
                                          client->settings->endpoint, client->repository, commit)
                           : NULL;
    while (url && rest) {
        char *name = curl_easy_escape(client->curl, strsep(&rest, "/"), 0);
        url = name ? arena_format(client->arena, "%s/%s", url, name) : NULL;
        curl_free(name);
    }
    return url;
}

/* Asks once for the rest of the file. `length` is what `fd` holds, before and after. */
static bool download_rest(struct hub_client *client, const char *url, const struct hub_file *file,
                          int fd, size_t *length, struct error *error)
{
    struct progress progress;
    progress_start(&progress, "downloading", *length, file->bytes,
                   !client->settings->no_progress_bar);
    struct exchange exchange = {
        .progress = &progress, .fd = fd, .length = *length, .limit_bytes = file->bytes};
    bool done = perform(client, url, &exchange, error);
    if (exchange.result == CURLE_RANGE_ERROR && ftruncate(fd, 0) == 0) {
        exchange.length = 0;
        done = perform(client, url, &exchange, error);
    }
    progress_end(&progress);
    buffer_free(&exchange.next_query);

    *length = exchange.length;
    if (done && *length < file->bytes)
        return error_system(error, "%s sent only %zu of %zu bytes", client->settings->endpoint,
                            *length, file->bytes);
    return done;
}

bool hub_client_download(struct hub_client *client, const char *commit, const struct hub_file *file,
                         int fd, struct error *error)
{
    const char *url = file_url(client, commit, file->path);
    size_t length = (size_t)lseek(fd, 0, SEEK_END);
    if (length < file->bytes)
        log_write(file->bytes >= MIB ? LOG_LEVEL_INFO : LOG_LEVEL_DEBUG, "%s %s of %s (%.1f MiB)",
                  length > 0 ? "resuming" : "downloading", file->path, client->repository,
                  (double)file->bytes / MIB);

    size_t furthest = length;
    for (int fruitless_tries = 0; length < file->bytes;) {
        if (download_rest(client, url, file, fd, &length, error))
            break;
        fruitless_tries = length > furthest ? 0 : fruitless_tries + 1;
        furthest = MAX(furthest, length);
        if (error->kind == ERROR_INPUT || fruitless_tries == MAX_FRUITLESS_TRIES)
            return false;
        log_warning("%s; trying again", error->message);
        usleep((FIRST_PAUSE_MS * 1000U) << fruitless_tries);
    }
    return true;
}
