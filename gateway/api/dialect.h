/* A wire format for generation: it parses into the one typed request, and writes from the one
 * stream of updates. A new dialect is one such table and a row in api.c. */
#pragma once

#include "gateway/api/answer.h"
#include "gateway/api/param.h"

struct dialect {
    /* On a helper thread. `completion` holds the defaults. */
    bool (*parse)(struct completion *completion, const struct param *body);
    /* On a helper thread: the body of a reply that is not streamed. */
    void (*write_answer)(struct buffer *out, const struct answer *answer);
    /* Any number of whole server-sent events. */
    void (*write_update)(struct buffer *out, const struct answer *answer,
                         const struct update *update);
    /* The body of a refusal. Returns its HTTP status. */
    int (*write_failure)(struct buffer *out, const struct failure *failure);
    const char *keep_alive; /* an event that the dialect's clients skip */
    size_t state_bytes;     /* of the answer's dialect_state */
};

extern const struct dialect OPENAI_CHAT;
extern const struct dialect OPENAI_TEXT;
