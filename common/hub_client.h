/* HTTP requests to a Hugging Face hub about one repository. Every call blocks. Requests start at
 * the endpoint alone, and a redirect to anywhere else goes without the token. */
#pragma once

#include <curl/curl.h>
#include <string.h>

#include "common/settings.h"

struct hub_file {
    const char *path;   /* inside the repository; never leads out of it */
    const char *digest; /* names its blob: SHA-256 of a large file, else git's SHA-1; unchecked */
    size_t bytes;
};

/* The files of one revision. Starts zeroed; the owner frees `files`. */
struct hub_listing {
    const char *commit;
    struct hub_file *files;
    size_t count;
    size_t capacity;
};

struct hub_client {
    const struct hub_settings *settings;
    const char *repository; /* ORG/NAME */
    struct arena *arena;    /* holds every string that is returned */
    CURL *curl;
    bool has_token;
    char problem[CURL_ERROR_SIZE];
};

/* Set the first three fields before. Close the client whether or not this succeeds. */
bool hub_client_open(struct hub_client *client, struct error *error);
void hub_client_close(struct hub_client *client);

/* Lists the main branch. */
bool hub_client_list(struct hub_client *client, struct hub_listing *listing, struct error *error);
/* Appends to `fd` until it has the file's size, and picks up again after a broken connection. */
bool hub_client_download(struct hub_client *client, const char *commit, const struct hub_file *file,
                         int fd, struct error *error);

static inline bool hub_is_hex(const char *string, size_t digits)
{
    return string && strlen(string) == digits && strspn(string, "0123456789abcdef") == digits;
}

enum { HUB_SHA1_DIGITS = 40, HUB_SHA256_DIGITS = 64 };
