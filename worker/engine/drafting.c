/* Which replies get drafts in a step, how many, and which tokens: docs/speculation.md.
 *
 * A draft is added if it should raise the step's tokens for each unit of time. Its cost is
 * reckoned, never timed, so the same requests are drafted alike on a busy machine. */
#include "worker/engine/state.h"

/* Chances are estimates, and a rejection also costs a replay. */
static const float LEAST_CHANCE = 0.4F;

struct candidate {
    struct sequence *sequence;
    uint32_t room_tokens;
    uint32_t draft_count;
    float chance; /* that all its drafts are kept */
};

/* What is expected of the step. The unit of time is one that has a single row. */
struct forecast {
    float tokens;
    float time;
    float draft_time;
    uint32_t spare_rows;
};

/* Drafts stay within the pages in hand, so they never cost another request its memory. */
static uint32_t count_room(const struct engine *engine, const struct sequence *sequence)
{
    const struct lease *lease = &sequence->lease;
    if (sequence->purpose != PURPOSE_REPLY || sequence->reason ||
        lease->position < sequence->read_end || sequence_unread_tokens(sequence) != 1)
        return 0;
    uint32_t end = MIN(lease->page_count * PAGE_TOKENS, sequence->max_count - 1);
    return MIN(end - sequence->prefix.count, engine->budget.draft_tokens);
}

static bool add_draft(struct candidate *candidate, struct forecast *forecast)
{
    if (candidate->draft_count == candidate->room_tokens || forecast->spare_rows == 0)
        return false;
    float chance =
        candidate->chance * ngrams_chance(&candidate->sequence->ngrams, candidate->draft_count);
    if (chance < MAX(LEAST_CHANCE, forecast->draft_time * forecast->tokens / forecast->time))
        return false;
    candidate->draft_count++;
    candidate->chance = chance;
    forecast->tokens += chance;
    forecast->time += forecast->draft_time;
    forecast->spare_rows--;
    return true;
}

static struct forecast forecast_without_drafts(const struct engine *engine)
{
    /* A backend runs about as many sequences at once as make a step two or three times as long. */
    float row_time = 1.5F / (float)engine->parts.model->backend->parallel;
    float rows = (float)engine->running.count;
    return (struct forecast){rows, 1 + (rows - 1) * row_time, row_time, engine->budget.draft_rows};
}

/* Returns how many there are. Each has a draft at least. */
static uint32_t choose(struct engine *engine, struct candidate candidates[MAX_TRIALS])
{
    struct forecast forecast = forecast_without_drafts(engine);
    uint32_t count = 0;
    FOR_QUEUE (sequence, &engine->running) {
        struct candidate candidate = {sequence, count_room(engine, sequence), 0, 1};
        if (candidate.room_tokens == 0 || count == engine->budget.trial_count)
            continue;
        ngrams_follow(&sequence->ngrams, sequence->tokens, sequence->prefix.count);
        if (add_draft(&candidate, &forecast))
            candidates[count++] = candidate;
    }
    for (bool added = true; added;) {
        added = false;
        for (uint32_t i = 0; i < count; i++)
            added |= add_draft(&candidates[i], &forecast);
    }
    return count;
}

/* The source may run on into the drafts themselves, as when a short phrase repeats, or into what
 * stands for an image. */
static void copy_drafts(const struct engine *engine, struct trial *trial, uint32_t count)
{
    struct sequence *sequence = trial->sequence;
    for (; trial->draft_count < count; trial->draft_count++) {
        uint32_t token = sequence->tokens[sequence->ngrams.source + trial->draft_count];
        if (token >= engine->parts.card->vocabulary.token_count)
            return;
        sequence->tokens[sequence->prefix.count + trial->draft_count] = token;
    }
}

void drafting_open_trials(struct engine *engine)
{
    struct candidate candidates[MAX_TRIALS];
    uint32_t count = choose(engine, candidates);
    for (uint32_t i = 0; i < count; i++)
        copy_drafts(engine, trials_open(&engine->trials, candidates[i].sequence),
                    candidates[i].draft_count);
}

void drafting_close_trials(struct engine *engine)
{
    for (uint32_t i = 0; i < engine->trials.count; i++) {
        const struct trial *trial = &engine->trials.items[i];
        engine->totals.drafted_tokens += trial->draft_count;
        engine->totals.accepted_draft_tokens += trial->kept_rows - 1;
    }
    trials_close(&engine->trials);
}
