/* The dense feed-forward: its step in the pass, and its settings and tensors. */
#include "worker/model/family.h"
#include "worker/model/pass.h"

static void run(struct pass *pass, const struct layer *layer)
{
    const struct feed_forward *weights = &layer->feed_forward;
    const struct matrix *const matrices[] = {&weights->gate, &weights->up};
    float *projected[COUNT_OF(matrices)];
    pass_read_residual(pass, weights->norm, COUNT_OF(matrices), matrices, projected);

    struct swiglu_op op = {projected[0], projected[1], weights->gate.rows};
    pass->backend->table->swiglu(pass->backend, pass->batch, &op);
    pass_add_to_residual(pass, &weights->down, op.gate);
}

static size_t measure(const struct layer *layer, struct backend_limits *limits)
{
    limits->columns = MAX(limits->columns, layer->feed_forward.down.columns);
    return (size_t)2 * layer->feed_forward.gate.rows;
}

static const struct half_layer densely = {run, measure};

void describe_feed_forward(struct loader *loader, struct layer *layer, const char *gguf_norm)
{
    struct feed_forward *weights = &layer->feed_forward;
    size_t width = loader->model->width;
    size_t inner = loader_count(loader, NAME("intermediate_size", "feed_forward_length"), REQUIRED);
    layer->feeding = &densely;
    weights->norm = loader_norm(loader, NAME("post_attention_layernorm.weight", gguf_norm), width);
    weights->gate =
        loader_matrix(loader, NAME("mlp.gate_proj.weight", "ffn_gate.weight"), inner, width);
    weights->up = loader_matrix(loader, NAME("mlp.up_proj.weight", "ffn_up.weight"), inner, width);
    weights->down =
        loader_matrix(loader, NAME("mlp.down_proj.weight", "ffn_down.weight"), width, inner);
}
