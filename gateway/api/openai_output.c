/* The envelopes of OpenAI's answers, chunks and errors. */
#include "gateway/api/openai.h"

#include <stdio.h>

#include "gateway/api/writer.h"

static void open_envelope(struct buffer *out, const struct openai_form *form, const char *type,
                          const struct answer *answer)
{
    char id[64];
    snprintf(id, sizeof id, "%s%s", form->id_prefix, answer->id);
    write_object(out, NULL);
    write_string(out, "id", id);
    write_string(out, "object", type);
    write_count(out, "created", (uint64_t)answer->created);
    write_text(out, "model", answer->model->name);
}

static void write_usage(struct buffer *out, const struct answer *answer)
{
    struct usage usage = answer_usage(answer);
    write_object(out, "usage");
    write_count(out, "prompt_tokens", usage.prompt_tokens);
    write_count(out, "completion_tokens", usage.completion_tokens);
    write_count(out, "total_tokens", usage.prompt_tokens + usage.completion_tokens);
    write_object(out, "prompt_tokens_details");
    write_count(out, "cached_tokens", usage.cached_tokens);
    write_object_end(out);
    write_object(out, "completion_tokens_details");
    write_count(out, "reasoning_tokens", usage.reasoning_tokens);
    write_object_end(out);
    write_object_end(out);
}

static void write_choice(struct buffer *out, const struct openai_form *form,
                         const struct answer *answer, const struct choice *choice,
                         const struct update *update)
{
    static const char *const reasons[] = {
        [OUTCOME_OPEN] = NULL,
        [OUTCOME_STOP_TOKEN] = "stop",
        [OUTCOME_STOP_STRING] = "stop",
        [OUTCOME_LENGTH] = "length",
    };
    write_object(out, NULL);
    write_count(out, "index", choice->index);
    form->write_content(out, answer, choice, update);
    if (answer->completion->request.logprobs)
        form->write_logprobs(out, answer, choice);
    else
        write_null(out, "logprobs");
    write_string(out, "finish_reason", reasons[choice->outcome]);
    write_object_end(out);
}

void openai_write_answer(struct buffer *out, const struct openai_form *form,
                         const struct answer *answer)
{
    open_envelope(out, form, form->answer_type, answer);
    write_array(out, "choices");
    for (uint32_t i = 0; i < answer->choice_count; i++)
        write_choice(out, form, answer, &answer->choices[i], NULL);
    write_array_end(out);
    write_usage(out, answer);
    answer_write_cache(out, answer);
    write_object_end(out);
}

static void write_chunk(struct buffer *out, const struct openai_form *form,
                        const struct answer *answer, const struct update *update)
{
    buffer_append_string(out, "data: ");
    open_envelope(out, form, form->chunk_type, answer);
    write_array(out, "choices");
    if (update->choice)
        write_choice(out, form, answer, update->choice, update);
    write_array_end(out);
    if (update->kind == UPDATE_END)
        write_usage(out, answer);
    if (answer->open_count == 0)
        answer_write_cache(out, answer);
    write_object_end(out);
    buffer_append_string(out, "\n\n");
}

void openai_write_update(struct buffer *out, const struct openai_form *form,
                         const struct answer *answer, const struct update *update)
{
    switch (update->kind) {
    case UPDATE_BEGIN:
        break; /* benchmarks take the first chunk for the first token */
    case UPDATE_TEXT:
    case UPDATE_CHOICE_END:
        write_chunk(out, form, answer, update);
        break;
    case UPDATE_END:
        if (answer->completion->stream_usage)
            write_chunk(out, form, answer, update);
        buffer_append_string(out, "data: [DONE]\n\n");
        break;
    case UPDATE_FAILURE:
        buffer_append_string(out, "data: ");
        openai_write_failure(out, update->failure);
        buffer_append_string(out, "\n\n");
        break;
    }
}

static const char *failure_code(const struct failure *failure)
{
    if (failure->kind == FAILURE_OVERFLOW)
        return "context_length_exceeded";
    return failure->kind == FAILURE_BAD_KEY ? "invalid_api_key" : NULL;
}

int openai_write_failure(struct buffer *out, const struct failure *failure)
{
    int status = failure_status(failure);
    write_object(out, NULL);
    write_object(out, "error");
    write_string(out, "message", failure->message);
    write_string(out, "type", status < 500 ? "invalid_request_error" : "server_error");
    write_string(out, "param", failure->field[0] ? failure->field : NULL);
    write_string(out, "code", failure_code(failure));
    write_object_end(out);
    write_object_end(out);
    return status;
}
