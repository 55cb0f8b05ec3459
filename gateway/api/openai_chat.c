/* POST /v1/chat/completions */
#include "gateway/api/openai.h"
#include "gateway/api/openai_messages.h"
#include "gateway/api/writer.h"

struct chat_stream {
    bool role_sent[MAX_CHOICES]; /* SDKs concatenate a role that is sent twice */
};

static bool refuse_unsupported(const struct param *body)
{
    static const char *const budgets[] = {"thinking_token_budget", "thinking_budget_tokens",
                                          "reasoning_budget_tokens"};
    for (size_t i = 0; i < COUNT_OF(budgets); i++) {
        bool unlimited = json_number_value(param_member(body, budgets[i]).json) < 0;
        if (!unlimited && !openai_refuse_field(body, budgets[i]))
            return false;
    }
    struct param modalities = param_member(body, "modalities");
    if (!param_array(modalities, SIZE_MAX))
        return false;
    for (size_t i = 0; i < json_array_size(modalities.json); i++) {
        if (!param_is(param_item(&modalities, i), "text"))
            return param_refuse(modalities, "only \"text\" is supported");
    }
    return openai_refuse_field(body, "audio") && openai_refuse_field(body, "web_search_options");
}

static bool parse(struct completion *completion, const struct param *body)
{
    struct request *request = &completion->request;
    struct param top = param_member(body, "top_logprobs");
    if (!openai_parse_chat(&completion->chat, body) || !openai_parse_options(completion, body) ||
        !refuse_unsupported(body) ||
        !param_bool(param_member(body, "logprobs"), &request->logprobs) ||
        !param_count(top, 0, MAX_TOP_LOGPROBS, &request->top_logprobs))
        return false;
    return request->logprobs || request->top_logprobs == 0 ||
           param_refuse(top, "needs logprobs: true");
}

static void write_token(struct buffer *out, const struct served_model *model, uint32_t token,
                        float logprob)
{
    struct text spelling = served_model_spell(model, token);
    write_count(out, "id", token);
    write_text(out, "token", spelling);
    write_logprob(out, "logprob", logprob);
    write_array(out, "bytes");
    for (size_t i = 0; i < spelling.length; i++)
        write_count(out, NULL, (unsigned char)spelling.bytes[i]);
    write_array_end(out);
}

static void write_score(struct buffer *out, const struct served_model *model,
                        const struct scored_token *score)
{
    write_object(out, NULL);
    write_token(out, model, score->token, score->logprob);
    write_array(out, "top_logprobs");
    for (uint32_t i = 0; i < score->top_count; i++) {
        write_object(out, NULL);
        write_token(out, model, score->top[i].token, score->top[i].score);
        write_object_end(out);
    }
    write_array_end(out);
    write_object_end(out);
}

static void write_logprobs(struct buffer *out, const struct answer *answer,
                           const struct choice *choice)
{
    write_object(out, "logprobs");
    write_array(out, "content");
    for (size_t i = 0; i < choice->score_count; i++)
        write_score(out, answer->model, &choice->scores[i]);
    write_array_end(out);
    write_object_end(out);
}

static void write_message(struct buffer *out, const struct reply *reply)
{
    write_object(out, "message");
    write_string(out, "role", "assistant");
    write_text(out, "content", buffer_text(&reply->content));
    if (reply->reasoning.length > 0)
        write_text(out, "reasoning_content", buffer_text(&reply->reasoning));
    write_object_end(out);
}

static void write_delta(struct buffer *out, struct chat_stream *stream, const struct update *update)
{
    bool *role_sent = &stream->role_sent[update->choice->index];
    write_object(out, "delta");
    if (!*role_sent)
        write_string(out, "role", "assistant");
    if (update->reasoning.bytes)
        write_text(out, "reasoning_content", update->reasoning);
    if (update->content.bytes)
        write_text(out, "content", update->content);
    else if (!*role_sent && !update->reasoning.bytes)
        write_string(out, "content", "");
    write_object_end(out);
    *role_sent = true;
}

static void write_content(struct buffer *out, const struct answer *answer,
                          const struct choice *choice, const struct update *update)
{
    if (update)
        write_delta(out, answer->dialect_state, update);
    else
        write_message(out, &choice->reply);
}

static const struct openai_form FORM = {"chatcmpl-", "chat.completion", "chat.completion.chunk",
                                        write_content, write_logprobs};

static void write_answer(struct buffer *out, const struct answer *answer)
{
    openai_write_answer(out, &FORM, answer);
}

static void write_update(struct buffer *out, const struct answer *answer,
                         const struct update *update)
{
    openai_write_update(out, &FORM, answer, update);
}

const struct dialect OPENAI_CHAT = {
    .parse = parse,
    .write_answer = write_answer,
    .write_update = write_update,
    .write_failure = openai_write_failure,
    .keep_alive = OPENAI_KEEP_ALIVE,
    .state_bytes = sizeof(struct chat_stream),
};
