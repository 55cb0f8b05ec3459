/* What has been generated for a completion, and the one stream of updates that tells of it. */
#pragma once

#include "gateway/api/completion.h"

enum outcome { OUTCOME_OPEN, OUTCOME_STOP_TOKEN, OUTCOME_STOP_STRING, OUTCOME_LENGTH };

struct scored_token {
    uint32_t token;
    float logprob;
    uint32_t top_count;
    struct token_score top[MAX_TOP_LOGPROBS];
    size_t offset; /* characters of the tokens before it */
};

struct choice {
    uint32_t index;
    struct cache_report cache;
    struct reply reply;
    uint32_t token_count; /* with the stop token, and those that spelt a stop string */
    uint32_t reasoning_tokens;
    enum outcome outcome;

    /* If logprobs were asked for. A stream keeps only those that it has yet to send. */
    struct scored_token *scores;
    size_t score_count;
    size_t score_capacity;
};

struct answer {
    char id[25]; /* random, in hex */
    time_t created;
    const struct served_model *model;
    const struct completion *completion;
    struct choice *choices;
    uint32_t choice_count;
    uint32_t open_count; /* choices that have yet to end */
    void *dialect_state; /* zeroed at first */
};

/* A stream is BEGIN; for each choice any TEXTs and then CHOICE_END, interleaved with those of the
 * other choices; and END. A FAILURE can end it at any point after BEGIN. */
enum update_kind { UPDATE_BEGIN, UPDATE_TEXT, UPDATE_CHOICE_END, UPDATE_END, UPDATE_FAILURE };

struct update {
    enum update_kind kind;
    const struct choice *choice;   /* TEXT and CHOICE_END; its scores are the new ones */
    struct text reasoning;         /* TEXT: what is new; absent if nothing is */
    struct text content;           /* likewise; it follows the reasoning */
    const struct failure *failure; /* FAILURE */
};

struct usage {
    uint64_t prompt_tokens; /* each prompt counts once, however many choices it has */
    uint64_t cached_tokens;
    uint64_t completion_tokens;
    uint64_t reasoning_tokens;
};

struct usage answer_usage(const struct answer *answer);

/* The "cache" member, which is the same in every dialect. Tokens are summed over the prompts, and
 * the rest is the first prompt's. */
void answer_write_cache(struct buffer *out, const struct answer *answer);
/* The same facts for the log. */
void answer_describe(struct buffer *line, const struct answer *answer);
