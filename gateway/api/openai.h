/* What OpenAI's Chat Completions and Completions dialects share. */
#pragma once

#include "gateway/api/dialect.h"

#define OPENAI_KEEP_ALIVE ": keep-alive\n\n"

/* Sampling, stops, streaming, and the cache and steering fields. */
bool openai_parse_options(struct completion *completion, const struct param *body);
/* Fails if the field is there and is not false or empty. */
bool openai_refuse_field(const struct param *body, const char *key);

/* How a dialect names its objects. */
struct openai_form {
    const char *id_prefix;
    const char *answer_type;
    const char *chunk_type;
    /* Each writes a member of a choice. `update` is NULL in a whole answer. */
    void (*write_content)(struct buffer *out, const struct answer *answer,
                          const struct choice *choice, const struct update *update);
    void (*write_logprobs)(struct buffer *out, const struct answer *answer,
                           const struct choice *choice);
};

void openai_write_answer(struct buffer *out, const struct openai_form *form,
                         const struct answer *answer);
void openai_write_update(struct buffer *out, const struct openai_form *form,
                         const struct answer *answer, const struct update *update);
int openai_write_failure(struct buffer *out, const struct failure *failure);
