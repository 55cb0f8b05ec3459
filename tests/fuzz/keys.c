/* A file of API keys. It reads alike as Windows saves it, and its admin key is one. */
#include "gateway/http/keys.h"
#include "tests/fuzz/fuzz.h"

void fuzz_one(struct text input)
{
    struct keys keys = {0};
    struct buffer secret = {0};
    struct error error;
    const char *path = fuzz_write("keys", input);
    bool loaded = keys_load(&keys, path, &error);
    CHECK(loaded == (keys.count > 0) && !keys_find(&keys, text_of("")));
    if (loaded && keys_read_first(&secret, path, true, &error)) {
        const struct caller *caller = keys_find(&keys, buffer_text(&secret));
        CHECK(caller && caller->admin && caller->tenant[0] && !strchr(caller->tenant, '/'));
    }

    size_t count = keys.count;
    path = fuzz_write_as_windows("keys", input);
    CHECK(!path || (keys_load(&keys, path, &error) == loaded && keys.count == count));
    buffer_free(&secret);
    keys_free(&keys);
}
