/* The parts that families are described with. A family reads its settings, and then says what each
 * layer is made of. It calls describe_trunk first. */
#pragma once

#include "worker/model/loader.h"

struct family {
    const char *model_type;   /* in config.json; may also end in "_text" there */
    const char *architecture; /* in GGUF */
    void (*describe)(struct loader *loader);
};

extern const struct family family_llama, family_qwen3, family_qwen3_5;

/* All but the layers: sizes, the embedding, the final norm and the head. */
void describe_trunk(struct loader *loader);

/* Makes `index` the layer whose tensors are being named, and loads the norm before its mixer. */
struct layer *describe_layer(struct loader *loader, uint32_t index);

/* Fails unless the heads share evenly, and have a size that the operations take. */
void check_heads(struct loader *loader, uint32_t heads, uint32_t shared_heads, uint32_t dim);

struct attention_features {
    bool gated;
    bool head_norms;
    bool adjacent_pairs; /* see struct rope */
    float default_theta;
    float default_rotary_share; /* of each head */
};

/* Each reads the settings that all such layers share. */
struct attention_op describe_attention_shape(struct loader *loader,
                                             const struct attention_features *features);
struct rope describe_rope(struct loader *loader, const struct attention_features *features,
                          uint32_t head_dim);
struct delta_op describe_delta_shape(struct loader *loader);

void describe_attention(struct loader *loader, struct layer *layer, struct attention_op shape,
                        const struct attention_features *features);
void describe_delta(struct loader *loader, struct layer *layer, struct delta_op shape);
/* `gguf_norm` names the norm before it. */
void describe_feed_forward(struct loader *loader, struct layer *layer, const char *gguf_norm);

/* A whole model whose layers are all attention. */
void describe_attention_model(struct loader *loader, const struct attention_features *features);
