/* Binds the settings and tensors of each kind of part, with the shapes that they must have. */
#include <math.h>

#include "worker/model/family.h"

static bool same_tensor(const struct tensor *a, const struct tensor *b)
{
    bool same =
        a->type == b->type && a->bytes == b->bytes && memcmp(a->data, b->data, a->bytes) == 0;
    model_files_release(a);
    model_files_release(b);
    return same;
}

static void describe_vocabulary(struct loader *loader)
{
    struct model *model = loader->model;
    struct name embedding_name = NAME("embed_tokens.weight", "token_embd.weight");
    struct name head_name = NAME("lm_head.weight", "output.weight");
    const struct tensor *embedding = loader_find(loader, embedding_name);
    size_t rows = embedding && embedding->rank == 2 ? MAX(embedding->shape[0], 1) : 1;
    model->embedding = loader_matrix(loader, embedding_name, rows, model->width);
    if (loader->failed || !embedding)
        return;

    /* The head is not under the trunk. Some tied models store it all the same. */
    const char *trunk = loader->trunk;
    loader->trunk = "";
    const struct tensor *head = loader_find(loader, head_name);
    const char *tie = "tie_word_embeddings";
    bool may_tie = loader->gguf || json_is_true(loader_setting(loader, NAME(tie, NULL))) ||
                   json_is_true(json_object_get(loader->files->config, tie));
    bool tied = head ? same_tensor(head, embedding) : may_tie;
    model->head = tied ? model->embedding : loader_matrix(loader, head_name, rows, model->width);
    loader->trunk = trunk;
}

static void refuse_unknown_features(struct loader *loader)
{
    const char *activation = json_string_value(loader_setting(loader, NAME("hidden_act", NULL)));
    if (activation && strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        loader_fail(loader, "the activation %s is not supported", activation);
    if (json_is_true(loader_setting(loader, NAME("use_sliding_window", NULL))))
        loader_fail(loader, "sliding-window attention is not supported");
}

static uint32_t count_layers(struct loader *loader)
{
    /* GGUF also counts the layers that only draft. */
    json_int_t count =
        loader_count(loader, NAME("num_hidden_layers", "block_count"), REQUIRED) -
        json_number_value(loader_setting(loader, NAME(NULL, "nextn_predict_layers")));
    if (count < 1 || count > MAX_LAYERS)
        loader_fail(loader, "the number of layers is not from 1 to %d", MAX_LAYERS);
    return loader->failed ? 0 : (uint32_t)count;
}

void describe_trunk(struct loader *loader)
{
    struct model *model = loader->model;
    refuse_unknown_features(loader);
    model->width = loader_count(loader, NAME("hidden_size", "embedding_length"), REQUIRED);
    model->context_tokens =
        loader_count(loader, NAME("max_position_embeddings", "context_length"), REQUIRED);
    model->epsilon =
        loader_real(loader, NAME("rms_norm_eps", "attention.layer_norm_rms_epsilon"), 1e-6F);

    size_t count = count_layers(loader);
    model->layers = arena_alloc(&model->arena, count, sizeof *model->layers);
    model->layout.segments =
        arena_alloc(&model->arena, count * MAX_LAYER_SEGMENTS + 1, sizeof(struct segment));
    if (model->layers && model->layout.segments)
        model->layer_count = (uint32_t)count;
    else
        loader->failed = !error_no_memory(loader->error);

    describe_vocabulary(loader);
    model->final_norm =
        loader_norm(loader, NAME("norm.weight", "output_norm.weight"), model->width);
    model->last_row_offset =
        loader_segment(loader, "last row", SEGMENT_RESULT, model->width * sizeof(float));
}

struct layer *describe_layer(struct loader *loader, uint32_t index)
{
    struct layer *layer = &loader->model->layers[index];
    loader->layer = (int)index;
    layer->mixer_norm = loader_norm(loader, NAME("input_layernorm.weight", "attn_norm.weight"),
                                    loader->model->width);
    return layer;
}

static void check_heads(struct loader *loader, uint32_t heads, uint32_t shared_heads, uint32_t dim)
{
    if (heads % shared_heads != 0)
        loader_fail(loader, "%u heads cannot share %u key heads evenly", heads, shared_heads);
    if (dim > MAX_HEAD_DIM || dim % 2 != 0)
        loader_fail(loader, "heads of size %u are not supported: it must be even and at most %d",
                    dim, MAX_HEAD_DIM);
}

struct attention_op describe_attention_shape(struct loader *loader,
                                             const struct attention_features *features)
{
    struct attention_op op = {.gated = features->gated, .epsilon = loader->model->epsilon};
    op.query_heads =
        loader_count(loader, NAME("num_attention_heads", "attention.head_count"), REQUIRED);
    op.kv_heads = loader_count(loader, NAME("num_key_value_heads", "attention.head_count_kv"),
                               op.query_heads);
    op.head_dim = loader_count(loader, NAME("head_dim", "attention.key_length"),
                               loader->model->width / op.query_heads);
    check_heads(loader, op.query_heads, op.kv_heads, op.head_dim);
    op.scale = 1 / sqrtf((float)op.head_dim);
    op.rope = describe_rope(loader, features, op.head_dim);
    return op;
}

void describe_attention(struct loader *loader, struct layer *layer, struct attention_op shape,
                        const struct attention_features *features)
{
    struct attention_mixer *mixer = &layer->attention;
    size_t width = loader->model->width;
    size_t query_width = (size_t)shape.query_heads * shape.head_dim;
    size_t kv_width = (size_t)shape.kv_heads * shape.head_dim;
    layer->kind = MIXER_ATTENTION;
    mixer->query = loader_matrix(loader, NAME("self_attn.q_proj.weight", "attn_q.weight"),
                                 query_width * (shape.gated ? 2 : 1), width);
    mixer->key =
        loader_matrix(loader, NAME("self_attn.k_proj.weight", "attn_k.weight"), kv_width, width);
    mixer->value =
        loader_matrix(loader, NAME("self_attn.v_proj.weight", "attn_v.weight"), kv_width, width);
    layer->mixer_out = loader_matrix(loader, NAME("self_attn.o_proj.weight", "attn_output.weight"),
                                     width, query_width);
    if (features->head_norms) {
        shape.query_norm = loader_norm(
            loader, NAME("self_attn.q_norm.weight", "attn_q_norm.weight"), shape.head_dim);
        shape.key_norm = loader_norm(loader, NAME("self_attn.k_norm.weight", "attn_k_norm.weight"),
                                     shape.head_dim);
    }
    shape.keys_offset = loader_segment(loader, "keys", SEGMENT_PAGED, kv_width * sizeof(uint16_t));
    shape.values_offset =
        loader_segment(loader, "values", SEGMENT_PAGED, kv_width * sizeof(uint16_t));
    mixer->attention = shape;
}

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
    layer->kind = MIXER_DELTA;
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

void describe_feed_forward(struct loader *loader, struct layer *layer, const char *gguf_norm)
{
    struct feed_forward *weights = &layer->feed_forward;
    size_t width = loader->model->width;
    size_t inner = loader_count(loader, NAME("intermediate_size", "feed_forward_length"), REQUIRED);
    weights->norm = loader_norm(loader, NAME("post_attention_layernorm.weight", gguf_norm), width);
    weights->gate =
        loader_matrix(loader, NAME("mlp.gate_proj.weight", "ffn_gate.weight"), inner, width);
    weights->up = loader_matrix(loader, NAME("mlp.up_proj.weight", "ffn_up.weight"), inner, width);
    weights->down =
        loader_matrix(loader, NAME("mlp.down_proj.weight", "ffn_down.weight"), width, inner);
}

void describe_attention_model(struct loader *loader, const struct attention_features *features)
{
    describe_trunk(loader);
    struct attention_op shape = describe_attention_shape(loader, features);
    for (uint32_t i = 0; i < loader->model->layer_count; i++) {
        struct layer *layer = describe_layer(loader, i);
        describe_attention(loader, layer, shape, features);
        describe_feed_forward(loader, layer, "ffn_norm.weight");
    }
}
