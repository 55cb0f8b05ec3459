#include "gateway/api/generation.h"

#include <sodium.h>
#include <stdlib.h>

/* Drives one choice. */
struct runner {
    struct generation *generation;
    struct choice *choice;
    struct job job;
    size_t told_reasoning_bytes;
    size_t told_content_bytes;
    size_t character_count;
};

static void tell(struct generation *generation, struct update update)
{
    generation->on_update(generation->context, &update);
}

static void fail(struct generation *generation, enum failure_kind kind, struct text cause)
{
    struct failure failure;
    failure_format(&failure, kind, NULL, "%.*s", (int)cause.length, cause.bytes ? cause.bytes : "");
    generation_cancel(generation);
    tell(generation, (struct update){.kind = UPDATE_FAILURE, .failure = &failure});
}

static void on_stranded(void *context, const char *cause)
{
    struct runner *runner = context;
    fail(runner->generation, FAILURE_UNAVAILABLE, text_of(cause));
}

static struct text take_untold(const struct buffer *text, size_t *told_bytes)
{
    size_t start = *told_bytes;
    *told_bytes = text->length;
    return start < text->length ? (struct text){text->bytes + start, text->length - start}
                                : (struct text){0};
}

static void tell_text(struct runner *runner)
{
    struct choice *choice = runner->choice;
    struct update update = {
        .kind = UPDATE_TEXT,
        .choice = choice,
        .reasoning = take_untold(&choice->reply.reasoning, &runner->told_reasoning_bytes),
        .content = take_untold(&choice->reply.content, &runner->told_content_bytes),
    };
    if (runner->generation->answer.completion->stream &&
        (update.reasoning.bytes || update.content.bytes)) {
        tell(runner->generation, update);
        choice->score_count = 0;
    }
}

static void end_choice(struct runner *runner, enum outcome outcome)
{
    struct generation *generation = runner->generation;
    struct choice *choice = runner->choice;
    if (!reply_finish(&choice->reply)) {
        on_stranded(runner, "out of memory");
        return;
    }
    tell_text(runner);
    choice->outcome = choice->reply.stop ? OUTCOME_STOP_STRING : outcome;
    generation->answer.open_count--;
    tell(generation, (struct update){.kind = UPDATE_CHOICE_END, .choice = choice});
    if (generation->answer.open_count == 0)
        tell(generation, (struct update){.kind = UPDATE_END});
}

static bool add_score(struct runner *runner, const struct request_event *event, struct text shown)
{
    struct choice *choice = runner->choice;
    if (!ARRAY_RESERVE(choice->scores, choice->score_capacity, choice->score_count + 1))
        return false;
    struct scored_token *score = &choice->scores[choice->score_count++];
    *score = (struct scored_token){
        .token = event->token,
        .logprob = event->logprob,
        .top_count = MIN(event->top_count, MAX_TOP_LOGPROBS),
        .offset = runner->character_count,
    };
    for (uint32_t i = 0; i < score->top_count; i++)
        score->top[i] = event->top[i];
    for (size_t i = 0; i < shown.length; i++)
        runner->character_count += !continues_character(shown.bytes[i]);
    return true;
}

static void on_token(struct runner *runner, const struct request_event *event)
{
    struct choice *choice = runner->choice;
    const struct job *job = &runner->job;
    bool ends_reply =
        !job->request.ignore_eos && model_card_stops_at(&job->model->card, event->token);
    struct text shown = ends_reply ? text_of("") : served_model_show(job->model, event->token);
    bool was_reasoning = reply_is_reasoning(&choice->reply);
    if ((job->request.logprobs && !add_score(runner, event, shown)) ||
        !reply_feed(&choice->reply, shown)) {
        on_stranded(runner, "out of memory");
        return;
    }
    choice->token_count++;
    choice->reasoning_tokens += was_reasoning || reply_is_reasoning(&choice->reply);

    if (choice->reply.stop) {
        router_cancel(runner->generation->router, &runner->job);
        end_choice(runner, OUTCOME_STOP_STRING);
    } else {
        tell_text(runner);
    }
}

static void on_started(struct choice *choice, const struct cache_report *report)
{
    /* A job that is sent again with part of its reply reports on more than the prompt. */
    if (choice->token_count == 0)
        choice->cache = *report;
    else
        choice->cache.exact &= report->exact;
}

static void on_event(void *context, const struct request_event *event)
{
    struct runner *runner = context;
    if (event->kind == EVENT_STARTED)
        on_started(runner->choice, &event->cache);
    else if (event->kind == EVENT_TOKEN)
        on_token(runner, event);
    else if (event->kind == EVENT_FINISHED)
        end_choice(runner, event->reason == FINISH_LENGTH ? OUTCOME_LENGTH : OUTCOME_STOP_TOKEN);
    else if (event->kind == EVENT_FAILED)
        fail(runner->generation, event->request_at_fault ? FAILURE_INVALID : FAILURE_INTERNAL,
             event->failure);
}

static void start_choice(struct generation *generation, uint32_t index, uint32_t context_tokens)
{
    const struct completion *completion = generation->answer.completion;
    struct choice *choice = &generation->answer.choices[index];
    struct runner *runner = &generation->runners[index];
    *choice = (struct choice){.index = index, .reply = completion_reply(completion, index)};
    *runner = (struct runner){
        .generation = generation,
        .choice = choice,
        .job = {.request = completion_request(completion, index, context_tokens),
                .model = generation->answer.model,
                .on_event = on_event,
                .on_stranded = on_stranded,
                .context = runner},
    };
    router_submit(generation->router, &runner->job);
}

bool generation_start(struct generation *generation, const struct completion *completion,
                      const struct served_model *model, uint32_t context_tokens,
                      struct arena *arena)
{
    uint32_t count = completion->prompt_count * completion->choices_per_prompt;
    struct choice *choices = arena_alloc(arena, count, sizeof *choices);
    generation->runners = arena_alloc(arena, count, sizeof *generation->runners);
    if (!choices || !generation->runners)
        return false;

    struct answer *answer = &generation->answer;
    *answer = (struct answer){
        .created = time(NULL),
        .model = model,
        .completion = completion,
        .choices = choices,
        .choice_count = count,
        .open_count = count,
    };
    unsigned char id[sizeof answer->id / 2];
    randombytes_buf(id, sizeof id);
    sodium_bin2hex(answer->id, sizeof answer->id, id, sizeof id);

    for (uint32_t i = 0; i < count; i++)
        start_choice(generation, i, context_tokens);
    return true;
}

static void for_each_job(struct generation *generation, void (*act)(struct router *, struct job *))
{
    for (uint32_t i = 0; i < generation->answer.choice_count; i++)
        act(generation->router, &generation->runners[i].job);
}

void generation_pause(struct generation *generation)
{
    for_each_job(generation, router_pause);
}

void generation_resume(struct generation *generation)
{
    for_each_job(generation, router_resume);
}

void generation_cancel(struct generation *generation)
{
    for_each_job(generation, router_cancel);
}

void generation_free(struct generation *generation)
{
    for (uint32_t i = 0; i < generation->answer.choice_count; i++) {
        reply_free(&generation->answer.choices[i].reply);
        free(generation->answer.choices[i].scores);
    }
}

uint64_t generation_epoch(const struct generation *generation)
{
    return generation->runners[0].job.epoch;
}
