/* The forward pass, for every family and every backend. */
#include "common/heartbeat.h"
#include "common/log.h"
#include "worker/model/mtp.h"
#include "worker/model/streams.h"
#include "worker/model/vision/tower.h"

static void run_layer(struct pass *pass, const struct layer *layer)
{
    const struct model *model = pass->model;
    streams_run_layer(pass, layer);
    if (layer->directions) {
        struct steer_op op = {model->activations.residual, layer->directions, model->width,
                              model->steer_by_projection, model->stream_count};
        pass->backend->table->steer(pass->backend, pass->batch, &op);
    }
}

static void inlay_images(struct pass *pass)
{
    size_t width = pass->model->width;
    for (uint32_t i = 0; i < pass->batch->inlay_count; i++) {
        const struct inlay *inlay = &pass->batch->inlays[i];
        pass->backend->table->upload(
            pass->backend, pass->model->activations.branch + inlay->first_row * width,
            inlay->values + inlay->skipped_rows * width, inlay->row_count * width * sizeof(float));
    }
}

static void run_pass(void *context, const struct batch *batch)
{
    struct pass *pass = context;
    const struct model *model = pass->model;
    pass->batch = batch;
    pass->log_cursor = model->activations.log;
    if (batch->row_count > 0) {
        pass->backend->table->embed(pass->backend, batch, model->activations.branch,
                                    &model->embedding);
        pass_multiply(pass, (struct multiply_op){model->activations.branch, NULL, NULL,
                                                 model->embedding_scale, model->width});
        inlay_images(pass);
        streams_start(pass);
        for (uint32_t i = 0; i < model->layer_count; i++) {
            pass->abandoned = batch->may_abandon && pass->abandon(pass->context);
            if (pass->abandoned)
                return;
            run_layer(pass, &model->layers[i]);
            heartbeat();
        }
        pass->log_mode = LOG_WRITING;
        pass_log(pass, model->activations.residual, model_row_width(model));
        pass->log_mode = LOG_OFF;
    }
    const float *pairs =
        model->mtp.loaded && batch->row_count > 0 ? mtp_pair_rows(pass, model->final_norm) : NULL;
    pass_finish(pass, &model->last_connection, model->final_norm);
    if (pairs)
        mtp_append(pass, pairs);
}

bool model_forward(const struct model *model, const struct batch *batch, abandon_function *abandon,
                   void *context)
{
    CHECK(model->activations.logits);
    struct pass pass = {
        .model = model, .backend = model->backend, .abandon = abandon, .context = context};
    model->backend->table->run(model->backend, batch, run_pass, &pass);
    if (!model->mtp.loaded)
        mtp_append_zeros(model, batch);
    return !pass.abandoned;
}

static void replay_pass(void *context, const struct batch *batch)
{
    struct pass *pass = context;
    const struct model *model = pass->model;
    pass->batch = batch;
    for (uint32_t i = 0; i < model->layer_count; i++) {
        const struct layer *layer = &model->layers[i];
        if (layer->prelude)
            layer->prelude->run(pass, layer);
        if (layer->recurrent)
            layer->mixing->run(pass, layer);
    }
    pass_log(pass, model->activations.residual, model_row_width(model));
    pass_finish(pass, &model->last_connection, model->final_norm);
}

void model_replay(const struct model *model, const struct batch *batch)
{
    struct pass pass = {
        .model = model,
        .backend = model->backend,
        .log_cursor = model->activations.log,
        .log_mode = LOG_READING,
    };
    model->backend->table->run(model->backend, batch, replay_pass, &pass);
}

static void mark_recurrent_layers(struct model *model)
{
    for (uint32_t i = 0; i < model->layout.segment_count; i++) {
        const struct segment *segment = &model->layout.segments[i];
        if (segment->kind == SEGMENT_RECURRENT)
            model->layers[segment->layer].recurrent = true;
    }
}

static bool allocate_floats(float **floats, struct model *model, size_t count, struct error *error)
{
    *floats = model->backend->table->allocate(model->backend, count * sizeof(float), error);
    return *floats != NULL;
}

static bool allocate_streams(struct model *model, struct backend_limits *limits,
                             struct error *error)
{
    struct activations *activations = &model->activations;
    size_t rows = limits->rows;
    size_t connecting = streams_measure(model, limits) * MAX(rows, limits->outputs);
    if (!allocate_floats(&activations->residual, model, rows * model_row_width(model), error))
        return false;
    activations->branch = activations->residual;
    return model->stream_count == 1 ||
           (allocate_floats(&activations->branch, model, rows * model->width, error) &&
            allocate_floats(&activations->connecting, model,
                            connecting + (size_t)MAX_PARTS * PART_ALIGNMENT_VALUES, error));
}

static bool allocate_selection(struct model *model, const struct backend_limits *limits,
                               struct error *error)
{
    size_t bytes = (size_t)limits->rows * limits->selection.kept_groups * sizeof(uint32_t);
    if (bytes > 0)
        model->activations.selection =
            model->backend->table->allocate(model->backend, bytes, error);
    return bytes == 0 || model->activations.selection;
}

bool model_prepare(struct model *model, struct backend_limits limits, struct error *error)
{
    size_t inner = 0;
    size_t logged = model_row_width(model);
    mark_recurrent_layers(model);
    limits.logits = model->head.rows;
    limits.columns = model->width;
    for (uint32_t i = 0; i < model->layer_count; i++) {
        const struct layer *layer = &model->layers[i];
        size_t prelude = layer->prelude ? layer->prelude->measure(layer, &limits) : 0;
        size_t mixing = layer->mixing->measure(layer, &limits);
        size_t feeding = layer->feeding->measure(layer, &limits);
        logged += layer->recurrent ? prelude + mixing : 0;
        inner = MAX(MAX(inner, prelude), MAX(mixing, feeding));
        limits.columns = MAX(limits.columns, layer->mixer_out.columns);
    }

    size_t drafting = mtp_measure(model, &limits);
    inner = MAX(inner, drafting);
    if (model->tower && !tower_prepare(model, &limits, error))
        return false;

    struct activations *activations = &model->activations;
    size_t rows = limits.rows;
    size_t outputs = limits.outputs;
    return allocate_streams(model, &limits, error) && allocate_selection(model, &limits, error) &&
           allocate_floats(&activations->normed, model, MAX(rows, outputs) * model->width, error) &&
           allocate_floats(&activations->inner, model,
                           rows * inner + (size_t)MAX_PARTS * PART_ALIGNMENT_VALUES, error) &&
           allocate_floats(&activations->logits, model, outputs * limits.logits, error) &&
           (limits.logged_rows == 0 ||
            allocate_floats(&activations->log, model, limits.logged_rows * logged, error)) &&
           model->backend->table->prepare(model->backend, &limits, error);
}
