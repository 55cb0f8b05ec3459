/* The forward pass, for every family and every backend. */
#include "common/heartbeat.h"
#include "common/log.h"
#include "worker/model/model.h"

/* Keeps each part of `inner` aligned for the widest loads. */
enum { PART_ALIGNMENT_VALUES = SEGMENT_ALIGNMENT / sizeof(float), MAX_PARTS = 6 };

struct pass {
    const struct model *model;
    struct backend *backend;
    const struct batch *batch;
    float *unused_inner;
    abandon_function *abandon;
    void *context;
    bool abandoned;
};

/* Room for `width` values a row, until the next half of a layer starts. */
static float *take(struct pass *pass, size_t width)
{
    float *part = pass->unused_inner;
    pass->unused_inner += round_up(pass->batch->row_count * width, PART_ALIGNMENT_VALUES);
    return part;
}

static void normalise(struct pass *pass, const float *in, const float *weight, uint32_t row_count)
{
    const struct model *model = pass->model;
    struct norm_op op = {
        model->activations.normed, in, weight, row_count, model->width, model->epsilon};
    pass->backend->table->norm(pass->backend, &op);
}

/* Starts half a layer: out[i] = matrices[i] times the normed residual. */
static void read_residual(struct pass *pass, const float *norm, uint32_t count,
                          const struct matrix *const matrices[], float *out[])
{
    const struct activations *activations = &pass->model->activations;
    struct matmul_op op = {
        .in = activations->normed, .row_count = pass->batch->row_count, .product_count = count};
    pass->unused_inner = activations->inner;
    for (uint32_t i = 0; i < count; i++) {
        out[i] = take(pass, matrices[i]->rows);
        op.products[i] = (struct product){out[i], matrices[i]};
    }
    normalise(pass, activations->residual, norm, op.row_count);
    pass->backend->table->matmul(pass->backend, &op);
}

static void add_to_residual(struct pass *pass, const struct matrix *matrix, const float *in)
{
    struct matmul_op op = {
        .in = in,
        .row_count = pass->batch->row_count,
        .product_count = 1,
        .products = {{pass->model->activations.residual, matrix}},
        .accumulate = true,
    };
    pass->backend->table->matmul(pass->backend, &op);
}

static const float *mix_by_attention(struct pass *pass, const struct layer *layer)
{
    const struct attention_mixer *mixer = &layer->attention;
    const struct matrix *const matrices[] = {&mixer->query, &mixer->key, &mixer->value};
    float *projected[COUNT_OF(matrices)];
    read_residual(pass, layer->mixer_norm, COUNT_OF(matrices), matrices, projected);

    struct attention_op op = mixer->attention;
    op.queries = projected[0];
    op.keys = projected[1];
    op.values = projected[2];
    op.out = take(pass, layer->mixer_out.columns);
    pass->backend->table->attention(pass->backend, pass->batch, &op);
    return op.out;
}

static const float *mix_by_delta(struct pass *pass, const struct layer *layer)
{
    const struct delta_mixer *mixer = &layer->delta;
    const struct matrix *const matrices[] = {&mixer->qkv, &mixer->gate, &mixer->decay,
                                             &mixer->strength};
    float *projected[COUNT_OF(matrices)];
    read_residual(pass, layer->mixer_norm, COUNT_OF(matrices), matrices, projected);

    struct convolution_op convolution = mixer->convolution;
    convolution.in = projected[0];
    convolution.out = take(pass, convolution.channels);
    pass->backend->table->convolution(pass->backend, pass->batch, &convolution);

    struct delta_op op = mixer->delta;
    op.qkv = convolution.out;
    op.gate = projected[1];
    op.decay = projected[2];
    op.strength = projected[3];
    op.out = take(pass, layer->mixer_out.columns);
    pass->backend->table->delta(pass->backend, pass->batch, &op);
    return op.out;
}

static void feed_forward(struct pass *pass, const struct feed_forward *weights)
{
    const struct matrix *const matrices[] = {&weights->gate, &weights->up};
    float *projected[COUNT_OF(matrices)];
    read_residual(pass, weights->norm, COUNT_OF(matrices), matrices, projected);

    struct swiglu_op op = {projected[0], projected[1], weights->gate.rows};
    pass->backend->table->swiglu(pass->backend, pass->batch, &op);
    add_to_residual(pass, &weights->down, op.gate);
}

/* The most that the functions above take for one row of the layer. */
static size_t inner_width(const struct layer *layer)
{
    const struct attention_mixer *attention = &layer->attention;
    const struct delta_mixer *delta = &layer->delta;
    size_t mixer = layer->kind == MIXER_ATTENTION
                       ? (size_t)attention->query.rows + attention->key.rows + attention->value.rows
                       : (size_t)2 * delta->qkv.rows + delta->gate.rows + 2 * delta->decay.rows;
    return MAX(mixer + layer->mixer_out.columns, (size_t)2 * layer->feed_forward.gate.rows);
}

static void run_layer(struct pass *pass, const struct layer *layer)
{
    const struct model *model = pass->model;
    const float *mixed =
        layer->kind == MIXER_ATTENTION ? mix_by_attention(pass, layer) : mix_by_delta(pass, layer);
    add_to_residual(pass, &layer->mixer_out, mixed);
    feed_forward(pass, &layer->feed_forward);
    if (layer->directions) {
        struct steer_op op = {model->activations.residual, layer->directions, model->width,
                              model->steer_by_projection};
        pass->backend->table->steer(pass->backend, pass->batch, &op);
    }
}

static void run_head(struct pass *pass)
{
    const struct model *model = pass->model;
    const struct activations *activations = &model->activations;
    uint32_t output_count = pass->batch->output_count;
    struct collect_op collect = {activations->normed, activations->residual, model->width,
                                 model->last_row_offset};
    pass->backend->table->collect(pass->backend, pass->batch, &collect);
    if (output_count == 0)
        return;

    struct matmul_op op = {
        .in = activations->normed,
        .row_count = output_count,
        .product_count = 1,
        .products = {{activations->logits, &model->head}},
    };
    normalise(pass, activations->normed, model->final_norm, output_count);
    pass->backend->table->matmul(pass->backend, &op);
}

static void run_pass(void *context, const struct batch *batch)
{
    struct pass *pass = context;
    const struct model *model = pass->model;
    pass->batch = batch;
    if (batch->row_count > 0) {
        pass->backend->table->embed(pass->backend, batch, model->activations.residual,
                                    &model->embedding);
        for (uint32_t i = 0; i < model->layer_count; i++) {
            pass->abandoned = batch->may_abandon && pass->abandon(pass->context);
            if (pass->abandoned)
                return;
            run_layer(pass, &model->layers[i]);
            heartbeat();
        }
    }
    run_head(pass);
}

bool model_forward(const struct model *model, const struct batch *batch, abandon_function *abandon,
                   void *context)
{
    CHECK(model->activations.logits);
    struct pass pass = {
        .model = model, .backend = model->backend, .abandon = abandon, .context = context};
    model->backend->table->run(model->backend, batch, run_pass, &pass);
    return !pass.abandoned;
}

static bool allocate_floats(float **floats, struct model *model, size_t count, struct error *error)
{
    *floats = model->backend->table->allocate(model->backend, count * sizeof(float), error);
    return *floats != NULL;
}

bool model_prepare(struct model *model, struct backend_limits limits, struct error *error)
{
    size_t inner = 0;
    limits.logits = model->head.rows;
    limits.columns = model->width;
    for (uint32_t i = 0; i < model->layer_count; i++) {
        const struct layer *layer = &model->layers[i];
        inner = MAX(inner, inner_width(layer));
        limits.columns = MAX(limits.columns, layer->mixer_out.columns);
        limits.columns = MAX(limits.columns, layer->feed_forward.down.columns);
        if (layer->kind == MIXER_ATTENTION) {
            limits.query_heads = MAX(limits.query_heads, layer->attention.attention.query_heads);
            limits.head_dim = MAX(limits.head_dim, layer->attention.attention.head_dim);
        }
    }

    struct activations *activations = &model->activations;
    size_t rows = limits.rows;
    size_t outputs = limits.outputs;
    return allocate_floats(&activations->residual, model, rows * model->width, error) &&
           allocate_floats(&activations->normed, model, MAX(rows, outputs) * model->width, error) &&
           allocate_floats(&activations->inner, model,
                           rows * inner + (size_t)MAX_PARTS * PART_ALIGNMENT_VALUES, error) &&
           allocate_floats(&activations->logits, model, outputs * limits.logits, error) &&
           model->backend->table->prepare(model->backend, &limits, error);
}
