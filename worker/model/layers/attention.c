/* Attention as a mixer: its step in the pass, and its settings and tensors. */
#include <math.h>

#include "worker/model/family.h"
#include "worker/model/pass.h"

static void run(struct pass *pass, const struct layer *layer)
{
    const struct attention_mixer *mixer = &layer->attention;
    const struct matrix *const matrices[] = {&mixer->query, &mixer->key, &mixer->value};
    float *projected[COUNT_OF(matrices)];
    pass_read_residual(pass, layer->mixer_norm, COUNT_OF(matrices), matrices, projected);

    struct attention_op op = mixer->attention;
    op.queries = projected[0];
    op.keys = projected[1];
    op.values = projected[2];
    op.out = pass_take(pass, layer->mixer_out.columns);
    pass->backend->table->attention(pass->backend, pass->batch, &op);
    pass_add_to_residual(pass, &layer->mixer_out, op.out);
}

void pass_append_keys(struct pass *pass, const struct layer *layer)
{
    const struct attention_mixer *mixer = &layer->attention;
    const struct matrix *const matrices[] = {&mixer->key, &mixer->value};
    float *projected[COUNT_OF(matrices)];
    pass_read_residual(pass, layer->mixer_norm, COUNT_OF(matrices), matrices, projected);

    struct attention_op op = mixer->attention;
    op.keys = projected[0];
    op.values = projected[1];
    pass->backend->table->attention(pass->backend, pass->batch, &op);
}

static size_t measure(const struct layer *layer, struct backend_limits *limits)
{
    const struct attention_mixer *mixer = &layer->attention;
    limits->query_heads = MAX(limits->query_heads, mixer->attention.query_heads);
    limits->head_dim = MAX(limits->head_dim, mixer->attention.head_dim);
    return (size_t)mixer->query.rows + mixer->key.rows + mixer->value.rows +
           layer->mixer_out.columns;
}

static const struct half_layer by_attention = {run, measure};

/* GGUF may list them by layer, with 0 for those that do not attend. */
static uint32_t count_kv_heads(struct loader *loader, uint32_t query_heads)
{
    struct name name = NAME("num_key_value_heads", "attention.head_count_kv");
    const json_t *by_layer = loader_setting(loader, name);
    if (!json_is_array(by_layer))
        return loader_count(loader, name, query_heads);
    json_int_t most = 1;
    for (size_t i = 0; i < json_array_size(by_layer); i++)
        most = MAX(most, json_integer_value(json_array_get(by_layer, i)));
    return (uint32_t)MIN(most, UINT32_MAX);
}

struct attention_op describe_attention_shape(struct loader *loader,
                                             const struct attention_features *features)
{
    struct attention_op op = {.gated = features->gated, .epsilon = loader->model->epsilon};
    op.query_heads =
        loader_count(loader, NAME("num_attention_heads", "attention.head_count"), REQUIRED);
    op.kv_heads = count_kv_heads(loader, op.query_heads);
    op.head_dim = loader_count(loader, NAME("head_dim", "attention.key_length"),
                               loader->model->width / op.query_heads);
    check_heads(loader, op.query_heads, op.kv_heads, op.head_dim);
    op.scale = 1 / sqrtf((float)op.head_dim);
    if (!features->no_rope)
        op.rope = describe_rope(loader, features, op.head_dim);
    else if (loader->model->options.yarn_factor > 0)
        loader_fail(loader, "--rope-scale does not apply to a model without RoPE");
    return op;
}

void describe_attention_pages(struct loader *loader, struct attention_op *op)
{
    op->kv_type = loader->model->options.kv_type;
    size_t bytes = (size_t)op->kv_heads * op->head_dim * kv_value_bytes(op->kv_type);
    op->keys_offset = loader_segment(loader, "keys", SEGMENT_PAGED, bytes);
    op->values_offset = op->latent_dim > 0 ? op->keys_offset
                                           : loader_segment(loader, "values", SEGMENT_PAGED, bytes);
    if (op->kv_type == KV_INT8)
        op->scales_offset =
            loader_segment(loader, "scales", SEGMENT_PAGED, 2 * sizeof(float) * op->kv_heads);
}

void describe_attention(struct loader *loader, struct layer *layer, struct attention_op shape,
                        const struct attention_features *features)
{
    struct attention_mixer *mixer = &layer->attention;
    size_t width = loader->model->width;
    size_t query_width = (size_t)shape.query_heads * shape.head_dim;
    size_t kv_width = (size_t)shape.kv_heads * shape.head_dim;
    layer->mixing = &by_attention;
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
    describe_attention_pages(loader, &shape);
    mixer->attention = shape;
}
