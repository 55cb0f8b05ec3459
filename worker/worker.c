#include "worker/worker.h"

#include <malloc.h>
#include <sodium.h>

#include "common/clock.h"
#include "common/log.h"
#include "worker/identity.h"
#include "worker/model/vision/tower.h"

struct backend *worker_open_backend(const struct settings *settings, struct error *error)
{
    struct backend_options options = {settings->device, settings->threads, NUMERICS_DEFAULT};
    if (settings->numerics)
        options.numerics = strcmp(settings->numerics, "fast") == 0 ? NUMERICS_FAST : NUMERICS_EXACT;
    return backend_open(&options, error);
}

struct model_options worker_model_options(const struct settings *settings)
{
    return (struct model_options){
        .kv_type = strcmp(settings->kv, "int8") == 0 ? KV_INT8 : KV_F16,
        .yarn_factor = settings->rope_scale,
        .quantise = settings->quantize != NULL,
        .without_mtp = settings->speculate == 0,
    };
}

static bool load_model(struct worker *worker, const char *path, struct error *error)
{
    struct model_files files;
    bool loaded =
        model_files_open(&files, path, error) &&
        model_load(&worker->model, &files, worker_model_options(worker->settings), worker->backend,
                   error) &&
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
    size_t cache_bytes = budget->block_count * cache_block_bytes(&model->layout);
    log_info("loaded %s (%s, %u layers) in %.1f s", worker->settings->model_name, model->family,
             model->layer_count, (clock_now_ms() - start_ms) / 1e3);
    log_info("arithmetic: %s; %u threads", worker->backend->arithmetic, worker->backend->threads);
    log_info("memory: weights %.0f MiB, cache %.0f MiB, running state %.0f MiB",
             (double)model->weight_bytes / MIB, (double)cache_bytes / MIB,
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

    worker->backend = worker_open_backend(settings, error);
    if (!worker->backend || !load_model(worker, path, error) ||
        !control_vectors_load(&worker->vectors, &worker->model, settings, error))
        return false;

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
    if (worker->backend)
        worker->backend->table->close(worker->backend);
}
