/* A loaded model and its one forward pass. Families differ by what their layers hold, never by
 * name.
 *
 * Each device has a stage: a struct model that describes every layer, but holds the weights of only
 * its own. So a layer's code knows of one backend. The last stage has the head, and stands for the
 * whole model in the functions below. */
#pragma once

#include "common/model_files.h"
#include "worker/backend/backend.h"

/* Each operation is filled in at load, but for its activations. */
struct attention_mixer {
    struct matrix query; /* [query_heads * head_dim, twice that if gated; width] */
    struct matrix key;   /* [kv_heads * head_dim, width] */
    struct matrix value; /* [kv_heads * head_dim, width] */
    struct attention_op attention;
    struct matrix index_query; /* [index.heads * index.head_dim, width]; no rows if it is dense */
    struct matrix index_key;   /* [index.head_dim, width] */
    struct index_op index;
};

struct latent_index {
    struct matrix query; /* [heads * head_dim, the queries' rank]; no rows if the layer has none */
    struct matrix key;   /* [head_dim, width] */
    struct matrix gate;  /* [head_dim, width] */
    struct matrix weights; /* [heads, width] */
    const float *key_norm; /* [head_dim] */
    const float *key_bias; /* [head_dim] */
    struct index_op op;
};

struct latent_mixer {
    struct matrix query;     /* [heads * a key's size, or a lower rank; width] */
    const float *query_norm; /* [rank] */
    struct matrix query_up;  /* [heads * a key's size, rank]; no rows without a rank */
    struct matrix latent;    /* [attention.head_dim, width] */
    struct matrix keys;      /* a stack of transposes, for `absorbing` into the queries */
    struct matrix values;    /* a stack, for `expanding` the results */
    struct head_product_op absorbing;
    struct head_product_op expanding;
    struct attention_op attention;
    struct latent_index index;
};

struct delta_mixer {
    struct matrix qkv;      /* [convolution.channels, width] */
    struct matrix gate;     /* [value_heads * value_dim, width] */
    struct matrix decay;    /* [value_heads, width] */
    struct matrix strength; /* [value_heads, width] */
    struct convolution_op convolution;
    struct delta_op delta;
};

/* The decay and the gate each pass through a narrow waist. */
struct channel_delta_mixer {
    struct matrix qkv[3];    /* [heads * dim, width] each */
    struct matrix strength;  /* [heads, width] */
    struct matrix decay_in;  /* [dim, width] */
    struct matrix decay_out; /* [heads * dim, dim] */
    struct matrix gate_in;   /* as the decay's */
    struct matrix gate_out;
    struct convolution_op convolutions[3];
    struct delta_op delta;
};

struct mamba_mixer {
    struct matrix qkv;  /* [convolution.channels, width] */
    struct matrix gate; /* [value_heads * value_dim, width] */
    struct matrix step; /* [value_heads, width] */
    const float *norm;  /* [value_heads * value_dim] */
    struct convolution_op convolution;
    struct delta_op scan;
};

/* out_gate * convolution(in_gate * value) */
struct convolution_mixer {
    struct matrix in_gate; /* [width, width], as are the others */
    struct matrix out_gate;
    struct matrix value;
    struct convolution_op convolution;
};

struct mixture {
    struct matrix router;      /* [shape.count, width] */
    struct matrix shared_gate; /* [1, width]; no rows if the shared expert has no gate */
    struct matrix gate;        /* a stack, as are the next two */
    struct matrix up;
    struct matrix down;
    struct route_op route;
    struct expert_shape shape;
};

struct feed_forward {
    const float *norm;  /* [width] */
    struct matrix gate; /* [inner, width] */
    struct matrix up;   /* [inner, width] */
    struct matrix down; /* [width, inner] */
};

/* See layers/gated_connection.c. `wide` is stream_count * width. */
struct gated_connection {
    const float *norm;   /* [wide] */
    struct matrix down;  /* [rank, wide] */
    const float *zeros;  /* [rank] */
    struct matrix up;    /* [wide, rank] */
    struct matrix gains; /* [stream_count, wide]; no rows in one that only reads */
};

struct hyper_connection {
    const float *ones;    /* [wide], for a norm that has no weights */
    struct matrix logits; /* [(2 + stream_count) * stream_count, wide] */
    struct balance_op balance;
};

/* See streams.h. With no kind it reads the streams' mean. */
struct connection {
    const struct connection_kind *kind;
    union {
        struct gated_connection gated;
        struct hyper_connection hyper;
    };
};

struct layer {
    const struct half_layer *prelude; /* adds to every stream before the mixer; or NULL */
    const struct half_layer *mixing;
    const struct half_layer *feeding;
    const float *mixer_norm; /* [width] */
    union {
        struct attention_mixer attention;
        struct latent_mixer latent;
        struct delta_mixer delta;
        struct channel_delta_mixer channel_delta;
        struct mamba_mixer mamba;
        struct convolution_mixer convolution;
    };
    struct matrix mixer_out; /* [width, what the mixer yields] */
    struct feed_forward feed_forward;
    struct mixture mixture;
    struct ngram_embedding *ngram; /* or NULL */
    struct connection mixer_connection;
    struct connection feed_connection;
    const float *directions; /* [control vectors, width] that steer this layer's result, or NULL */
    bool recurrent;          /* its mixer keeps state; from model_prepare on */
    bool experts_on_host;    /* if it has any */
    size_t bytes_before;     /* the stage's weight_bytes when this layer was reached */
};

/* See mtp.c. */
struct mtp {
    bool loaded;
    uint32_t segment_count; /* the layout's last, which it has even if this is not loaded */
    size_t weight_bytes;
    const float *token_norm;  /* [width] */
    const float *hidden_norm; /* [stream_count, width] */
    struct matrix merge;      /* [width, 2 * width] */
    struct layer layer;
    struct connection last_connection;
    const float *final_norm; /* [width] */
};

enum { MAX_LAYERS = 1024, MAX_LAYER_SEGMENTS = 6 };

/* Rows that one layer leaves for later ones, and that therefore go from device to device. */
struct carried {
    void *rows;
    size_t row_bytes;
};

enum { MAX_CARRIED = 8 };

/* Device memory. A row of `inner` has room for all that one half of a layer computes. */
struct activations {
    float *residual; /* [rows, stream_count, width] */
    float *branch;   /* [rows, width], which a half adds to: the residual, if that is one stream */
    float *connecting;   /* for connections, if there are several */
    uint32_t *selection; /* [rows, kept_groups] from the latest index, if the model has any */
    float *normed;       /* [rows or outputs, width] */
    float *inner;        /* [rows, inner_width] */
    float *logits;       /* [outputs, embedding.rows] */
    float *log; /* of logged rows: each recurrent mixer's inputs in turn, then the residual */
    struct carried carried[MAX_CARRIED];
    uint32_t carried_count;
};

/* The host's memory, for experts that are computed there. */
struct offload {
    float *in;              /* [rows, width] */
    float *out;             /* [rows, width] */
    struct choice *choices; /* [rows, chosen] */
};

/* Which device computes what. The backends are borrowed. */
struct split {
    uint32_t device_count;
    struct backend *devices[MAX_DEVICES];
    uint32_t first_layers[MAX_DEVICES]; /* from 0 up, so that each device has at least one */
    uint32_t host_layers; /* the experts of layers below this are on `host`, and not on a card */
    struct backend *host;
};

/* How the user wants a model run. Zeros run it as its files say. */
struct model_options {
    enum kv_type kv_type;
    uint32_t yarn_factor;
    bool quantise; /* float matrices, to Q8_0 */
    bool without_mtp;
    bool quiet; /* its warnings have been given already */
};

struct model {
    struct backend *backend;
    struct split split;
    uint32_t device;      /* this stage's place in it */
    uint32_t first_layer; /* of those that this stage holds */
    uint32_t end_layer;
    struct model_options options;
    const char *family;
    uint32_t width;
    uint32_t stream_count;
    uint32_t context_tokens; /* that it was made for */
    float epsilon;
    float embedding_scale;
    float branch_scale;  /* of what each half of a layer adds to the residual */
    float swiglu_limit;  /* see swiglu_op */
    size_t weight_bytes; /* on this stage's device */
    size_t host_bytes;   /* of this stage's experts on the host */

    struct matrix embedding; /* [vocabulary, width] */
    bool holds_embedding;
    bool tied; /* the head is the embedding */
    uint32_t layer_count;
    struct layer *layers;
    struct connection last_connection;
    const float *final_norm; /* [width] */
    struct matrix head;      /* [vocabulary, width] */
    struct mtp mtp;
    bool steer_by_projection;
    struct tower *tower; /* NULL unless it takes images */

    struct layout layout;
    size_t last_row_offset;
    struct activations activations;
    struct offload offload;
    struct arena arena;

    /* Of the last stage only. */
    struct model *stages[MAX_DEVICES]; /* by device */
    const char *arithmetic;            /* names all that decides the bits, as a backend's does */
    void *crossing;                    /* host: carried rows between two devices */
};

/* Of the residual. */
static inline uint32_t model_row_width(const struct model *model)
{
    return model->stream_count * model->width;
}

static inline bool model_is_last(const struct model *stage)
{
    return stage->device + 1 == stage->split.device_count;
}

static inline bool model_holds(const struct model *stage, uint32_t layer)
{
    return layer >= stage->first_layer && layer < stage->end_layer;
}

/* Checks every setting and tensor before it loads any. The files may be closed afterwards. Free the
 * model whether or not this succeeds. */
bool model_load(struct model *model, const struct model_files *files, struct model_options options,
                const struct split *split, struct error *error);
/* The device memory goes when the backend closes. */
void model_free(struct model *model);
/* On all devices and the host. */
size_t model_weight_bytes(const struct model *model);

/* Allocates activations and prepares the backends. The caller sets the limits that concern batches,
 * and the model adds its own. */
bool model_prepare(struct model *model, struct backend_limits limits, struct error *error);

typedef bool abandon_function(void *context);

/* Leaves the batch's outputs in activations.logits. If the batch may be abandoned, `abandon` is
 * asked between layers. False if it said yes; the spans' slot_out and snapshots are then garbage.
 */
bool model_forward(const struct model *model, const struct batch *batch, abandon_function *abandon,
                   void *context);

/* Takes the state through rows that the last pass logged, and multiplies by no weights. The batch
 * is that pass's, cut to those rows and with no outputs. Its spans may be narrowed. */
void model_replay(const struct model *model, const struct batch *batch);

/* Runs the MTP head alone, and leaves its logits as model_forward does. Each span is one row. Its
 * slot_in has the trunk's last row if `first`, and otherwise is the slot_out of the draft before.
 */
void model_draft(const struct model *model, const struct batch *batch, bool first);
