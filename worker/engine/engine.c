#include <stdlib.h>

#include "worker/engine/state.h"

enum { MAX_BACKGROUND_REQUESTS = 64 };

static bool set_up(struct engine *engine, struct error *error)
{
    struct model *model = engine->parts.model;
    const struct settings *settings = engine->parts.settings;
    struct budget *budget = &engine->budget;
    struct arena *arena = &engine->arena;
    uint32_t token_count = engine->parts.card->vocabulary.token_count;
    if (token_count > model->head.rows)
        return error_input(error, "the tokenizer has %u tokens, but the model has only %u",
                           token_count, model->head.rows);

    budget_plan_batches(budget, model, settings);
    struct backend_limits limits =
        batcher_limits(budget, &model->layout, engine->parts.vectors->count);
    size_t parallel = budget->parallel;
    engine->events = arena_alloc(arena, parallel * MAX_EVENTS_A_SEQUENCE, sizeof *engine->events);
    engine->draws = arena_alloc(arena, parallel, sizeof *engine->draws);
    engine->results = arena_alloc(arena, parallel, sizeof *engine->results);
    if (!engine->events || !engine->draws || !engine->results ||
        !batcher_create(&engine->batcher, &engine->cache, &limits, arena))
        return error_no_memory(error);

    return lexicon_create(&engine->lexicon, engine->parts.card, arena, error) &&
           model_prepare(model, limits, error) &&
           budget_plan_cache(budget, model, settings, error) &&
           cache_create(&engine->cache, model->backend, &model->layout, budget->block_count,
                        budget->slot_count, error);
}

struct engine *engine_create(const struct engine_parts *parts, struct error *error)
{
    struct engine *engine = calloc(1, sizeof *engine);
    if (!engine) {
        error_no_memory(error);
        return NULL;
    }
    engine->parts = *parts;
    TAILQ_INIT(&engine->running.list);
    TAILQ_INIT(&engine->waiting.list);
    TAILQ_INIT(&engine->background.list);
    if (set_up(engine, error))
        return engine;
    engine_destroy(engine);
    return NULL;
}

static void drop(struct queue *queue, struct sequence *sequence)
{
    queue_remove(queue, sequence);
    sequence_destroy(sequence);
}

void engine_destroy(struct engine *engine)
{
    if (!engine)
        return;
    FOR_QUEUE (sequence, &engine->running)
        schedule_retire(engine, sequence, CHECKPOINT_NONE);
    FOR_QUEUE (sequence, &engine->waiting)
        drop(&engine->waiting, sequence);
    FOR_QUEUE (sequence, &engine->background)
        drop(&engine->background, sequence);
    cache_destroy(&engine->cache);
    arena_free(&engine->arena);
    free(engine);
}

const struct budget *engine_budget(const struct engine *engine)
{
    return &engine->budget;
}

struct cache *engine_cache(struct engine *engine)
{
    return &engine->cache;
}

/* Work that was meant to prepare for a request is of no use once that has come. */
static void cancel_overtaken(struct queue *queue, const struct sequence *arrival,
                             const struct lineage *lineage)
{
    FOR_QUEUE (sequence, queue) {
        if (sequence->purpose == PURPOSE_REPLY)
            continue;
        uint32_t common = prefix_common_tokens(&sequence->prefix, &arrival->prefix);
        bool next_turn = common > 0 && sequence->conversation != 0 &&
                         sequence->conversation == lineage->previous_digest;
        sequence->cancelled |= next_turn || common == sequence->prefix.count;
    }
}

bool engine_submit(struct engine *engine, const struct request *request, struct error *error)
{
    struct sequence_rules rules = {
        .card = engine->parts.card,
        .lexicon = &engine->lexicon,
        .vectors = engine->parts.vectors,
        .history = engine->parts.settings->steering_keep_cache ? &engine->cache : NULL,
        .context_tokens = engine->budget.context_tokens,
        .skip_cache = engine->budget.keeps_nothing,
    };
    struct sequence *sequence = sequence_create(request, &rules, error);
    if (!sequence)
        return false;

    if (sequence->purpose != PURPOSE_REPLY) {
        if (engine->background.count >= MAX_BACKGROUND_REQUESTS)
            drop(&engine->background, TAILQ_FIRST(&engine->background.list));
        sequence->cancelled = sequence->skip_cache;
        sequence->after_request = engine->cache.requests;
        queue_append(&engine->background, sequence);
        return true;
    }
    if (!sequence->skip_cache) {
        cancel_overtaken(&engine->running, sequence, &request->lineage);
        cancel_overtaken(&engine->background, sequence, &request->lineage);
    }
    queue_append(&engine->waiting, sequence);
    return true;
}

/* NULL stands for every id. One that has finished only feeds its last token, and is left to. */
static void cancel_in(struct queue *queue, const uint64_t *id)
{
    FOR_QUEUE (sequence, queue) {
        if (sequence->purpose == PURPOSE_REPLY && !sequence->finished &&
            (!id || sequence->id == *id))
            sequence->cancelled = true;
    }
}

void engine_cancel(struct engine *engine, uint64_t id)
{
    cancel_in(&engine->running, &id);
    cancel_in(&engine->waiting, &id);
}

void engine_cancel_all(struct engine *engine)
{
    cancel_in(&engine->running, NULL);
    cancel_in(&engine->waiting, NULL);
}

bool engine_has_work(const struct engine *engine)
{
    return engine->running.count + engine->waiting.count + engine->background.count > 0;
}

struct events engine_step(struct engine *engine)
{
    engine->event_count = 0;
    schedule_update(engine);
    if (engine->running.count > 0)
        step_run(engine);
    return (struct events){.count = engine->event_count,
                           .items = engine->events,
                           .statistics = engine_statistics(engine)};
}

struct statistics engine_statistics(const struct engine *engine)
{
    const struct cache *cache = &engine->cache;
    const struct sequence *first = TAILQ_FIRST(&engine->running.list);
    uint32_t in_background = first && first->purpose != PURPOSE_REPLY;
    struct statistics statistics = engine->totals;
    statistics.running_requests = engine->running.count - in_background;
    statistics.waiting_requests = engine->waiting.count;
    statistics.background_requests = engine->background.count + in_background;
    statistics.checkpoints = cache->tree.checkpoint_count;
    statistics.cache_budget_bytes = cache->blocks.count * cache->storage.block_bytes;
    statistics.cache_used_bytes =
        statistics.cache_budget_bytes - cache->blocks.free_count * cache->storage.block_bytes;
    statistics.read_ahead_used_tokens = cache->used_ahead_tokens;
    statistics.read_ahead_wasted_tokens = cache->tree.wasted_ahead_tokens;
    statistics.evictions = cache->evictions;
    return statistics;
}
