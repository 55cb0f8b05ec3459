#include "worker/worker.h"

#include <malloc.h>
#include <math.h>
#include <sodium.h>

#include "common/clock.h"
#include "common/hub.h"
#include "common/log.h"
#include "worker/identity.h"
#include "worker/model/vision/tower.h"

struct wish worker_wish(const struct settings *settings, const struct model_files *files)
{
    struct model_options options = {
        .kv_type = strcmp(settings->kv, "int8") == 0 ? KV_INT8 : KV_F16,
        .yarn_factor = settings->rope_scale,
        .quantise = settings->quantize != NULL,
        .without_mtp = settings->speculate == 0,
    };
    return (struct wish){settings, files, options};
}

/* Writes the plan to the stream, or without one to the log. */
static bool plan(struct split *split, const struct wish *wish, FILE *stream, struct error *error)
{
    struct arena arena = {0};
    struct string_list lines = {0};
    bool planned = devices_divide(split, wish, error) &&
                   rehearsal_describe(&lines, wish, split, &arena, error);
    for (size_t i = 0; planned && i < lines.count; i++) {
        if (stream)
            fprintf(stream, "%s\n", lines.items[i]);
        else
            log_info("plan: %s", lines.items[i]);
    }
    arena_free(&arena);
    return planned;
}

static bool load_model(struct worker *worker, const char *path, struct error *error)
{
    struct model_files files;
    struct wish wish = worker_wish(worker->settings, &files);
    bool loaded =
        model_files_open(&files, path, error) && plan(&worker->split, &wish, NULL, error) &&
        model_load(&worker->model, &files, wish.options, &worker->split, error) &&
        model_card_load(&worker->card, &files, &worker->arena, error) &&
        tower_load(&worker->model, &files, &worker->card.vocabulary, worker->settings, error) &&
        identity_find(&worker->identity, &files, &worker->model, worker->settings->cache_dir,
                      error);
    model_files_close(&files);
    /* The tokenizer's file, parsed, took tens of megabytes in small pieces. */
    malloc_trim(0);
    return loaded;
}

static void log_sizes(const struct worker *worker, double start_ms)
{
    const struct model *model = &worker->model;
    const struct budget *budget = engine_budget(worker->engine);
    double state_mib = (double)model->layout.state_bytes / MIB;
    size_t cache_bytes = budget->block_count * model->layout.block_bytes;
    log_info("loaded %s (%s, %u layers) in %.1f s", worker->settings->model_name, model->family,
             model->layer_count, (clock_now_ms() - start_ms) / 1e3);
    log_info("arithmetic: %s; %u threads", model->arithmetic,
             (worker->split.host ?: model->backend)->threads);
    log_info("memory: weights %.0f MiB, cache %.0f MiB, running state %.0f MiB",
             (double)model_weight_bytes(model) / MIB, (double)cache_bytes / MIB,
             budget->slot_count * state_mib);
    log_info("context %u tokens, %u requests at once, chunks of %u; a token takes %.1f KiB and a "
             "checkpoint %.1f MiB",
             budget->context_tokens, budget->parallel, budget->chunk_tokens,
             (double)model->layout.page_bytes / PAGE_TOKENS / KIB, state_mib);
    if (model->tower)
        log_info("images: up to %u tokens each", vision_max_tokens(&model->tower->vision));
    if (budget->draft_tokens > 0)
        log_info("drafts of up to %u tokens, from %s", budget->draft_tokens,
                 model->mtp.loaded ? "the MTP head" : "n-grams");
    if (budget->context_tokens > model->context_tokens)
        log_warning("the model was made for at most %u tokens", model->context_tokens);
}

bool worker_open(struct worker *worker, const struct settings *settings, const char *path,
                 poll_function *poll, void *context, struct error *error)
{
    double start_ms = clock_now_ms();
    *worker = (struct worker){.settings = settings};
    if (sodium_init() < 0)
        return error_system(error, "cannot start libsodium");

    if (!devices_open(&worker->split, settings, error) || !load_model(worker, path, error) ||
        !control_vectors_load(&worker->vectors, &worker->model, settings, error))
        return false;

    if (!isnan(settings->temperature))
        worker->card.defaults.temperature = (float)settings->temperature;
    struct engine_parts parts = {
        &worker->model, worker->identity, &worker->card, &worker->vectors, settings, poll, context};
    worker->engine = engine_create(&parts, error);
    if (!worker->engine)
        return false;
    log_sizes(worker, start_ms);
    return true;
}

void worker_close(struct worker *worker)
{
    engine_destroy(worker->engine);
    model_free(&worker->model);
    arena_free(&worker->arena);
    devices_close(&worker->split);
}

bool worker_print_plan(FILE *stream, struct settings *settings, struct error *error)
{
    const char *path = hub_resolve(settings->model, settings, error);
    if (!path)
        return false;
    struct split split = {0};
    struct model_files files;
    struct wish wish = worker_wish(settings, &files);
    bool printed = model_files_open(&files, path, error) && devices_open(&split, settings, error) &&
                   plan(&split, &wish, stream, error);
    devices_close(&split);
    model_files_close(&files);
    return printed;
}

static bool list_groups(FILE *stream, uint32_t card_count, struct settings *settings,
                        struct error *error)
{
    const char *path = hub_resolve(settings->model, settings, error);
    if (!path)
        return false;
    struct model_files files;
    struct wish wish = worker_wish(settings, &files);
    bool listed =
        model_files_open(&files, path, error) && devices_group(stream, card_count, &wish, error);
    model_files_close(&files);
    return listed;
}

bool worker_list_devices(FILE *stream, struct settings *settings, struct error *error)
{
    struct error reason;
    uint32_t card_count = backend_count_cards(&reason);
    if (card_count > 1 && settings->model)
        return list_groups(stream, card_count, settings, error);
    for (uint32_t index = 0; index < card_count; index++)
        fprintf(stream, "cuda:%u\n", index);
    if (card_count == 0) {
        log_info("using the CPU: %s", reason.message);
        fprintf(stream, "cpu\n");
    }
    return true;
}
