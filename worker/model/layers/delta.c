/* The gated delta rule as a mixer: its step in the pass, and its settings and tensors. */
#include <math.h>

#include "worker/model/family.h"
#include "worker/model/pass.h"

static void run(struct pass *pass, const struct layer *layer)
{
    const struct delta_mixer *mixer = &layer->delta;
    const struct matrix *const matrices[] = {&mixer->qkv, &mixer->gate, &mixer->decay,
                                             &mixer->strength};
    float *projected[COUNT_OF(matrices)];
    pass_read_residual(pass, layer->mixer_norm, COUNT_OF(matrices), matrices, projected);

    struct convolution_op convolution = mixer->convolution;
    convolution.in = projected[0];
    convolution.out = pass_take(pass, convolution.channels);
    pass->backend->table->convolution(pass->backend, pass->batch, &convolution);

    struct delta_op op = mixer->delta;
    op.qkv = convolution.out;
    op.gate = projected[1];
    op.decay = projected[2];
    op.strength = projected[3];
    op.out = pass_take(pass, layer->mixer_out.columns);
    pass->backend->table->delta(pass->backend, pass->batch, &op);
    pass_add_to_residual(pass, &layer->mixer_out, op.out);
}

static size_t measure(const struct layer *layer, UNUSED struct backend_limits *limits)
{
    const struct delta_mixer *mixer = &layer->delta;
    return (size_t)2 * (mixer->qkv.rows + mixer->gate.rows + mixer->decay.rows);
}

static const struct half_layer by_delta = {run, measure};

struct delta_op describe_delta_shape(struct loader *loader)
{
    struct delta_op op = {.epsilon = loader->model->epsilon};
    op.key_heads = loader_count(loader, NAME("linear_num_key_heads", "ssm.group_count"), REQUIRED);
    op.value_heads =
        loader_count(loader, NAME("linear_num_value_heads", "ssm.time_step_rank"), REQUIRED);
    op.key_dim = loader_count(loader, NAME("linear_key_head_dim", "ssm.state_size"), REQUIRED);
    op.value_dim = loader_count(loader, NAME("linear_value_head_dim", "ssm.inner_size"), REQUIRED);
    if (loader->gguf)
        op.value_dim = MAX(op.value_dim / op.value_heads, 1);
    check_heads(loader, op.value_heads, op.key_heads, op.key_dim);
    check_heads(loader, op.value_heads, op.key_heads, op.value_dim);
    return op;
}

static struct convolution_op describe_convolution(struct loader *loader, size_t channels)
{
    size_t taps = loader_count(loader, NAME("linear_conv_kernel_dim", "ssm.conv_kernel"), REQUIRED);
    if (taps < 2 || taps > MAX_CONVOLUTION_TAPS)
        loader_fail(loader, "a convolution of width %zu is not supported", taps);
    const float *stored = loader_floats(
        loader, NAME("linear_attn.conv1d.weight", "ssm_conv1d.weight"), channels, taps);
    float *by_tap = loader_scratch(loader, taps * channels);
    for (size_t i = 0; by_tap && i < taps * channels; i++)
        by_tap[i % taps * channels + i / taps] = stored[i];

    return (struct convolution_op){
        .weight = loader_upload(loader, by_tap, taps * channels),
        .channels = (uint32_t)channels,
        .taps = (uint32_t)taps,
        .window_offset = loader_segment(loader, "window", SEGMENT_RECURRENT,
                                        (taps - 1) * channels * sizeof(float)),
    };
}

void describe_delta(struct loader *loader, struct layer *layer, struct delta_op shape)
{
    struct delta_mixer *mixer = &layer->delta;
    size_t width = loader->model->width;
    size_t heads = shape.value_heads;
    size_t value_width = heads * shape.value_dim;
    size_t channels = (size_t)2 * shape.key_heads * shape.key_dim + value_width;
    layer->mixing = &by_delta;
    mixer->qkv = loader_matrix(loader, NAME("linear_attn.in_proj_qkv.weight", "attn_qkv.weight"),
                               channels, width);
    mixer->gate = loader_matrix(loader, NAME("linear_attn.in_proj_z.weight", "attn_gate.weight"),
                                value_width, width);
    mixer->decay = loader_matrix(loader, NAME("linear_attn.in_proj_a.weight", "ssm_alpha.weight"),
                                 heads, width);
    mixer->strength = loader_matrix(loader, NAME("linear_attn.in_proj_b.weight", "ssm_beta.weight"),
                                    heads, width);
    layer->mixer_out = loader_matrix(loader, NAME("linear_attn.out_proj.weight", "ssm_out.weight"),
                                     width, value_width);
    mixer->convolution = describe_convolution(loader, channels);

    /* GGUF stores the rate, and a folder its logarithm. */
    float *rates = loader_floats(loader, NAME("linear_attn.A_log", "ssm_a"), 1, heads);
    for (size_t h = 0; rates && !loader->gguf && h < heads; h++)
        rates[h] = -expf(rates[h]);
    shape.decay_rate = loader_upload(loader, rates, heads);
    shape.decay_bias = loader_vector(loader, NAME("linear_attn.dt_bias", "ssm_dt.bias"), heads);
    shape.norm =
        loader_vector(loader, NAME("linear_attn.norm.weight", "ssm_norm.weight"), shape.value_dim);
    shape.state_offset = loader_segment(loader, "state", SEGMENT_RECURRENT,
                                        value_width * shape.key_dim * sizeof(float));
    mixer->delta = shape;
}
