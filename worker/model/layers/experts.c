/* A mixture of experts as the feed-forward: its step in the pass, and its settings and tensors. The
 * layer's dense feed-forward is the shared expert, which every row takes. */
#include "worker/model/family.h"
#include "worker/model/joining.h"
#include "worker/model/stage.h"

enum { CHOICE_VALUES = sizeof(struct choice) / sizeof(float) };

static void run_routed(struct pass *pass, const struct layer *layer, const float *logits)
{
    const struct model *model = pass->model;
    const struct mixture *mixture = &layer->mixture;
    struct route_op route = mixture->route;
    route.choices = (struct choice *)pass_take(pass, (size_t)route.chosen * CHOICE_VALUES);
    route.logits = logits;
    route.row_count = pass->batch->row_count;
    route.scale *= model->branch_scale;
    pass->backend->table->route(pass->backend, &route);

    struct experts_op op = {
        .out = model->activations.branch,
        .in = model->activations.normed,
        .choices = route.choices,
        .row_count = route.row_count,
        .shape = mixture->shape,
        .gate = &mixture->gate,
        .up = &mixture->up,
        .down = &mixture->down,
    };
    pass_experts(pass, layer, &op);
}

static void run(struct pass *pass, const struct layer *layer)
{
    const struct mixture *mixture = &layer->mixture;
    const struct feed_forward *shared = &layer->feed_forward;
    const struct matrix *const matrices[] = {&mixture->router, &shared->gate, &shared->up,
                                             &mixture->shared_gate};
    float *projected[COUNT_OF(matrices)];
    bool gated = mixture->shared_gate.rows > 0;
    pass_read_residual(pass, shared->norm, COUNT_OF(matrices) - !gated, matrices, projected);
    run_routed(pass, layer, projected[0]);

    struct swiglu_op op = {projected[1], projected[2], shared->gate.rows};
    pass->backend->table->swiglu(pass->backend, pass->batch, &op);
    if (gated)
        pass_multiply(pass, (struct multiply_op){op.gate, NULL, projected[3], 1, op.width});
    pass_add_to_residual(pass, &shared->down, op.gate);
}

static size_t measure(const struct layer *layer, struct backend_limits *limits)
{
    struct expert_shape shape = layer->mixture.shape;
    size_t shared = layer->feed_forward.gate.rows;
    limits->columns = MAX(limits->columns, MAX(shared, shape.inner));
    limits->experts = shape; /* all of a model's mixtures have one */
    return shape.count + 2 * shared + 1 + (size_t)shape.chosen * CHOICE_VALUES;
}

static const struct half_layer by_experts = {run, measure};

/* From a tensor that has `stride` rows for each expert, `rows` of them from `first` on. */
static struct matrix load_stack(struct loader *loader, struct name name, size_t count,
                                struct row_run run, size_t columns)
{
    run.tensor = loader_require(loader, name, count, run.stride, columns);
    run.repeats = count - 1;
    run.padding = stack_pitch_rows(run.count) - run.count;
    return loader_join(loader, &run, 1, columns);
}

/* From a folder's tensors for each expert. */
static struct matrix gather_stack(struct loader *loader, const char *part, size_t count,
                                  size_t rows, size_t columns)
{
    struct row_run runs[MAX_EXPERTS];
    for (size_t i = 0; i < count; i++) {
        char name[NAME_BYTES];
        snprintf(name, sizeof name, "mlp.experts.%zu.%s_proj.weight", i, part);
        runs[i] = (struct row_run){
            .tensor = loader_require(loader, NAME(name, NULL), 1, rows, columns),
            .count = rows,
            .padding = stack_pitch_rows(rows) - rows,
        };
    }
    return loader_join(loader, runs, count, columns);
}

static void describe_stacks(struct loader *loader, struct mixture *mixture)
{
    size_t count = mixture->shape.count;
    size_t width = mixture->shape.width;
    size_t inner = mixture->shape.inner;
    if (loader_find(loader, NAME("mlp.experts.0.gate_proj.weight", NULL))) {
        mixture->gate = gather_stack(loader, "gate", count, inner, width);
        mixture->up = gather_stack(loader, "up", count, inner, width);
        mixture->down = gather_stack(loader, "down", count, width, inner);
        return;
    }

    struct name both = NAME("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight");
    bool fused = !loader->gguf || loader_find(loader, both);
    struct row_run run = {.count = inner, .stride = fused ? 2 * inner : inner};
    mixture->gate =
        load_stack(loader, fused ? both : NAME(NULL, "ffn_gate_exps.weight"), count, run, width);
    run.first = fused ? inner : 0;
    mixture->up =
        load_stack(loader, fused ? both : NAME(NULL, "ffn_up_exps.weight"), count, run, width);
    mixture->down = load_stack(loader, NAME("mlp.experts.down_proj", "ffn_down_exps.weight"), count,
                               (struct row_run){.count = width, .stride = width}, inner);
}

bool has_experts(const struct loader *loader)
{
    return json_number_value(loader_setting(loader, NAME("num_experts", "expert_count"))) > 0;
}

static struct expert_shape describe_shape(struct loader *loader)
{
    struct expert_shape shape = {.width = loader->model->width};
    shape.count = loader_count(loader, NAME("num_experts", "expert_count"), REQUIRED);
    shape.chosen = loader_count(loader, NAME("num_experts_per_tok", "expert_used_count"), REQUIRED);
    shape.inner =
        loader_count(loader, NAME("moe_intermediate_size", "expert_feed_forward_length"), REQUIRED);
    if (shape.count > MAX_EXPERTS || shape.chosen > MIN(shape.count, MAX_CHOSEN_EXPERTS))
        loader_fail(loader, "choosing %u of %u experts is not supported: the most is %d of %d",
                    shape.chosen, shape.count, MAX_CHOSEN_EXPERTS, MAX_EXPERTS);
    return shape;
}

/* Rounding these would change which experts are chosen, and save next to nothing. */
static struct matrix load_router(struct loader *loader, struct name name, size_t rows)
{
    loader->keeps_floats = true;
    struct matrix matrix = loader_matrix(loader, name, rows, loader->model->width);
    loader->keeps_floats = false;
    return matrix;
}

void describe_experts(struct loader *loader, struct layer *layer, const char *gguf_norm,
                      bool shared_is_gated)
{
    struct mixture *mixture = &layer->mixture;
    struct expert_shape shape = describe_shape(loader);
    if (loader->failed)
        return;
    layer->feeding = &by_experts;
    mixture->shape = shape;
    mixture->route = (struct route_op){
        .count = shape.count,
        .chosen = shape.chosen,
        .normalise =
            !json_is_false(loader_setting(loader, NAME("norm_topk_prob", "expert_weights_norm"))),
        .scale = 1,
    };
    mixture->router =
        load_router(loader, NAME("mlp.gate.weight", "ffn_gate_inp.weight"), shape.count);
    loader->to_host = layer->experts_on_host;
    describe_stacks(loader, mixture);
    loader->to_host = false;

    struct name inner =
        NAME("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
    describe_swiglu(loader, layer, gguf_norm, NAME("mlp.shared_expert", "_shexp"),
                    loader_count(loader, inner, REQUIRED));
    if (shared_is_gated)
        mixture->shared_gate = load_router(
            loader, NAME("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"), 1);
}
